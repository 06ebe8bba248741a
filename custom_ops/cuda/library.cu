// Hands the CUDA kernels to the core when this library is opened.
//
// It has its own copy of the program's reader, so only plain data crosses between the two
// libraries, and different compilers may build them.
#include <exception>
#include <stdexcept>
#include <string>

#include "../core/row_rules.h"
#include "dense_rules.cuh"
#include "kernels.cuh"

namespace ko::cuda {
namespace {

template <class Body>
const char* guarded(const Body& body) {
  thread_local std::string message;
  try {
    body();
    return nullptr;
  } catch (const std::exception& error) {
    message = std::string("The keras_opt CUDA kernel did not run: ") + error.what() + ".";
    return message.c_str();
  }
}

const char* on_measure(Span<double> program, Span<Buffer> inputs, Buffer result,
                       Executor executor) {
  return guarded([&] { measure(read_measure(program, inputs, result), result, Stream(executor)); });
}

const char* on_update(const char* rule, Span<double> program, Span<Buffer> state,
                      Span<Buffer> inputs, Executor executor) {
  return guarded([&] {
    const Signature* row_rule = signature_of(RowRules{}, rule);
    const Signature* signature = row_rule ? row_rule : signature_of(DenseRules{}, rule);
    if (!signature) throw std::invalid_argument("it has no such rule");
    const Update update = read_update(rule, signature, row_rule, program, state, inputs);
    (row_rule ? update_rows : update_dense)(update, Stream(executor));
  });
}

__attribute__((constructor)) void register_with_core() { ko_register_cuda(on_measure, on_update); }

}  // namespace
}  // namespace ko::cuda
