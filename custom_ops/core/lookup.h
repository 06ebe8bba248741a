// Reads and checks the call of a pooled lookup, which is an update with the rule "lookup".
// keras_opt/_kernels/lookup/native_lookup.py writes what is read here.
//
// program  the count of tables; then per output: its count of slots and its count of tables;
//          per table of that output: ForGradient and its count of features;
//          per feature of that table: (slot, Combiner, Padding, length check, id check or 0,
//          whether it has lengths, whether it has weights, whether it trains the table)
// inputs   the tables, one for each time that the program lists one; then per feature its ids,
//          lengths if any, and weights if any
// results  the Problem; per output its pooled rows, and per table what ForGradient names
#pragma once

#include <vector>

#include "api.h"
#include "bags.h"

namespace ko {

enum class ForGradient : int32_t { kNone, kIdsAndSources, kWithScales };

struct Lookup {
  std::vector<Feature> features;
  Problem* problem;
};

// Throws std::invalid_argument.
Lookup read_lookup(Span<double> program, Span<Buffer> results, Span<Buffer> inputs);

}  // namespace ko
