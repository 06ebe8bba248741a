// What the stand-in for the driver, the simulated device and tests/gpu/simulation.py share.
#pragma once

#include <functional>
#include <vector>

#include "../../core/api.h"
#include "machine.h"

namespace simulated {

// tests/gpu/simulation.py declares the same struct.
struct Settings {
  // The core, built with the sanitizers.
  decltype(&ko_measure) measure;
  decltype(&ko_update) update;
  decltype(&ko_check_ids) check_ids;

  int64_t driver_version, devices, architectures[3];
  int64_t device;               // the one that calls are for
  int64_t uses_default_stream;  // as torch may
  int64_t tries_all_orders;     // and all alignments, which must give the same bits
  int64_t runs_in_place;        // for tables that are too large to copy
  int64_t allocations_allowed, launch_error, copy_error, drops_work;

  // Of the last call.
  int64_t launches, parcels, threads, sorting_blocks, scratch_bytes;
};

struct Context {
  int device, retained;
};

// Work waits here with a copy of its arguments, and runs after the call, as in a CUDA graph.
struct Stream {
  Context* context;
  std::vector<std::function<void(Order)>> work;
};

// The one that the present call was lent.
Stream& lent_stream();
bool has_current_context();

}  // namespace simulated

extern "C" simulated::Settings simulated_settings;
