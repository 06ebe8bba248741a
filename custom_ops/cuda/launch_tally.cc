// Reads the call that keras_opt/_kernels/native/tally.py writes, and launches tally.cuh.
#include "../core/reading.h"
#include "passes.h"

namespace ko::cuda {

void tally(Span<double> numbers, Span<Buffer> given_results, Span<Buffer> given_inputs,
           const Executor& executor) {
  Queue<double> program(numbers, "numbers in the program");
  Queue<Buffer> inputs(given_inputs, "inputs"), results(given_results, "results");
  const auto take = [](Queue<Buffer>& queue, int64_t size, bool is_count) {
    const Buffer& buffer = queue.take();
    const bool is_real = buffer.dtype == DType::kFloat32 || buffer.dtype == DType::kFloat64;
    require(buffer.size == size && (is_count ? is_index(buffer.dtype) : is_real),
            "a tensor of a tally has the wrong size or type");
    return buffer;
  };
  constexpr int64_t kMost = 0x7FFFFFFF;
  TallyArguments call{};
  const int64_t variables = take_integer(program, 1, kMost);
  call.unscale = program.take(), call.limit = program.take();
  for (int64_t* each : {&call.period, &call.last_count, &call.rewind}) {
    *each = take_integer(program, 1, kMost);
  }
  call.skips = take_integer(program, 0, 1);
  call.squares = take(inputs, 2 * variables, false);
  call.calls = take(inputs, 1, true), call.skipped = take(inputs, 1, true);
  call.counts = take(inputs, variables, true), call.norm = take(inputs, 1, false);
  call.is_update = results.take();
  require(call.is_update.size == 1 && call.is_update.dtype == DType::kBool, "a flag is one bool");
  call.factor = take(results, 1, false), call.steps = take(results, variables, true);
  call.new_calls = take(results, 1, true), call.new_skipped = take(results, 1, true);
  call.new_counts = take(results, variables, true), call.new_norm = take(results, 1, false);
  program.finish(), inputs.finish(), results.finish();
  Stream stream(executor);
  stream.launch("ko_tally", 1, call);
  stream.submit();
}

}  // namespace ko::cuda
