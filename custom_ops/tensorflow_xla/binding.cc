// Compiles the TensorFlow ops under XLA, into custom calls to the handlers of ../jax/binding.cc.
#include <cinttypes>
#include <cstdio>
#include <cstring>
#include <string>
#include <utility>
#include <vector>

#include "../core/api.h"
#include "tensorflow/compiler/tf2xla/xla_op_kernel.h"
#include "xla/ffi/api/c_api.h"

// Declared in xla/ffi/api/ffi.h, which would add much to the time that this file takes to compile.
namespace xla::ffi {
const XLA_FFI_Api* GetXlaFfiApi();
}

namespace {

namespace tf = tensorflow;

using Aliases = std::vector<std::pair<xla::ShapeIndex, std::pair<int64_t, xla::ShapeIndex>>>;

// A handler's attributes are MLIR text. Doubles are written as their bits, which is exact and can
// also express infinity.
std::string program_attribute(const std::string& bytes) {
  std::string text = "program = array<f64";
  for (size_t at = 0; at + sizeof(uint64_t) <= bytes.size(); at += sizeof(uint64_t)) {
    uint64_t bits;
    std::memcpy(&bits, bytes.data() + at, sizeof(bits));
    char number[24];
    std::snprintf(number, sizeof(number), "%c 0x%016" PRIX64, at ? ',' : ':', bits);
    text += number;
  }
  return text + ">";
}

// A handler sees only static shapes. If the number of rows is known only at run time, as after
// tf.unique, pad to its upper bound. The padding rows get the id -1, so the core drops them.
xla::XlaOp padded(xla::XlaOp value, const xla::Shape& shape) {
  if (shape.dimensions().empty() || !shape.is_dynamic_dimension(0)) return value;
  const xla::XlaOp whole = xla::RemoveDynamicDimension(value, 0);
  if (shape.element_type() != xla::S32 && shape.element_type() != xla::S64) return whole;
  xla::XlaBuilder* builder = value.builder();
  const xla::XlaOp is_used =
      xla::Lt(xla::Iota(builder, xla::S32, shape.dimensions(0)), xla::GetDimensionSize(value, 0));
  const xla::XlaOp dropped =
      xla::ConvertElementType(xla::ConstantR0<int32_t>(builder, -1), shape.element_type());
  return xla::Select(is_used, whole, xla::Broadcast(dropped, shape.dimensions()));
}

class CustomCallOp : public tf::XlaOpKernel {
 public:
  explicit CustomCallOp(tf::OpKernelConstruction* context) : XlaOpKernel(context) {
    std::string bytes;
    OP_REQUIRES_OK(context, context->GetAttr("program", &bytes));
    attributes_ = program_attribute(bytes);
  }

 protected:
  // The core reads row-major memory, and XLA would otherwise choose layouts freely.
  struct Operands {
    std::vector<xla::XlaOp> values;
    std::vector<xla::Shape> shapes;

    absl::Status read(tf::XlaOpKernelContext* context) {
      for (int i = 0; i < context->num_inputs(); ++i) {
        const absl::StatusOr<xla::Shape> shape = context->InputXlaShape(i);
        if (!shape.ok()) return shape.status();
        values.push_back(padded(context->Input(i), *shape));
        shapes.push_back(xla::ShapeUtil::MakeShapeWithDescendingLayout(shape->element_type(),
                                                                       shape->dimensions()));
      }
      return absl::OkStatus();
    }
  };

  xla::XlaOp call(tf::XlaOpKernelContext* context, const char* handler, const Operands& operands,
                  const xla::Shape& result, const Aliases& aliases) const {
    return xla::CustomCallWithLayout(context->builder(), handler, operands.values, result,
                                     operands.shapes, "{" + attributes_ + "}",
                                     /*has_side_effect=*/false, aliases, /*literal=*/nullptr,
                                     xla::SCHEDULE_NONE, xla::API_VERSION_TYPED_FFI);
  }

  std::string attributes_;
};

class MeasureOp : public CustomCallOp {
 public:
  explicit MeasureOp(tf::OpKernelConstruction* context) : CustomCallOp(context) {
    OP_REQUIRES_OK(context, context->GetAttr("count", &count_));
  }

  void Compile(tf::XlaOpKernelContext* context) override {
    Operands operands;
    OP_REQUIRES_OK(context, operands.read(context));
    const xla::Shape result =
        xla::ShapeUtil::MakeShapeWithDescendingLayout(context->output_xla_type(0), {2, count_});
    context->SetOutput(0, call(context, "keras_opt_measure", operands, result, {}));
  }

 private:
  int64_t count_;
};

class UpdatedOp : public CustomCallOp {
 public:
  explicit UpdatedOp(tf::OpKernelConstruction* context) : CustomCallOp(context) {
    std::string rule;
    OP_REQUIRES_OK(context, context->GetAttr("rule", &rule));
    attributes_ += ", rule = \"" + rule + "\"";
  }

  void Compile(tf::XlaOpKernelContext* context) override {
    Operands operands;
    OP_REQUIRES_OK(context, operands.read(context));
    const int count = context->num_outputs();
    Aliases aliases;
    for (int i = 0; i < count; ++i) aliases.push_back({{i}, {i, {}}});
    const xla::Shape state =
        xla::ShapeUtil::MakeTupleShape(absl::MakeConstSpan(operands.shapes).first(count));
    const xla::XlaOp results = call(context, "keras_opt_update", operands, state, aliases);
    for (int i = 0; i < count; ++i) context->SetOutput(i, xla::GetTupleElement(results, i));
  }
};

}  // namespace

// Not REGISTER_XLA_OP: TensorFlow reads that list once, often before this library is loaded.
REGISTER_KERNEL_BUILDER(Name("KerasOptMeasure").Device("XLA_CPU_JIT"), MeasureOp);
REGISTER_KERNEL_BUILDER(Name("KerasOptMeasure").Device("XLA_GPU_JIT"), MeasureOp);
REGISTER_KERNEL_BUILDER(Name("KerasOptUpdated").Device("XLA_CPU_JIT"), UpdatedOp);
REGISTER_KERNEL_BUILDER(Name("KerasOptUpdated").Device("XLA_GPU_JIT"), UpdatedOp);

// Returns whether XLA accepts the handler.
KO_EXPORT bool ko_register_xla_handler(const char* name, const char* platform,
                                       XLA_FFI_Handler* handler) {
  const XLA_FFI_Api* api = xla::ffi::GetXlaFfiApi();
  XLA_FFI_Handler_Register_Args arguments{};
  arguments.struct_size = XLA_FFI_Handler_Register_Args_STRUCT_SIZE;
  arguments.name = {name, std::strlen(name)};
  arguments.platform = {platform, std::strlen(platform)};
  arguments.bundle.execute = handler;
  return api->XLA_FFI_Handler_Register(&arguments) == nullptr;
}
