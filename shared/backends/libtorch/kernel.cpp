#include "shared/backends/libtorch/kernel.h"

#include <ATen/Context.h>
#include <ATen/EmptyTensor.h>
#include <ATen/Parallel.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>
#include <c10/core/DefaultDtype.h>
#include <torch/headeronly/version.h>

#include <algorithm>
#include <cstring>

#include "shared/backends/libtorch/allowlist.h"
#include "shared/backends/libtorch/batch_norm.h"
#include "shared/backends/libtorch/core_kernel.h"
#include "shared/backends/libtorch/foreach.h"
#include "shared/backends/libtorch/op_libraries.h"
#include "shared/backends/libtorch/portable_kernels.h"
#include "shared/backends/libtorch/schema_digest.h"
#include "shared/backends/libtorch/seed.h"
#include "shared/backends/libtorch/settings.h"
#include "shared/backends/libtorch/triangles.h"
#include "shared/backends/libtorch/types.h"
#include "shared/backends/libtorch/value_guard.h"
#include "shared/ops/core/op.h"

namespace teletensor::libtorch {
namespace {

constexpr const char* kSameVersion =
    "use the same version of PyTorch on both machines, or run this op on the CPU";

const char* blame_for_shapes(const Signature& signature) {
  return is_foreign_op(signature.op)
             ? "; the op's fake implementation, which gives its shapes, is wrong"
             : "; that is a fault in teletensor, so please report it, and meanwhile run this op on "
               "the CPU";
}

c10::OperatorHandle find_op(const std::string& full_name) {
  const std::size_t dot = std::min(full_name.find('.'), full_name.size());
  const c10::OperatorName name(full_name.substr(0, dot),
                               full_name.substr(std::min(dot + 1, full_name.size())));
  const auto op = c10::Dispatcher::singleton().findSchema(name);
  const auto returns_view = [](const c10::Argument& result) {
    return result.alias_info() != nullptr && !result.alias_info()->isWrite();
  };
  const bool is_foreign = is_foreign_op(name.name);
  if (is_foreign && (!op || !is_library_op(name.name))) throw missing_library_op(name.name);
  if ((!is_foreign && !is_allowed(name.name)) ||
      (op && std::ranges::any_of(op->schema().returns(), returns_view))) {
    throw Error(ErrorKind::kUnsupported,
                "a server does not run this op; move its tensors to the CPU and run it there");
  }
  if (!op) {
    throw Error(ErrorKind::kUnsupported, "the server's PyTorch " TORCH_VERSION " lacks this op; ",
                kSameVersion);
  }
  return *op;
}

c10::TypePtr without_optional(const c10::TypePtr& type) {
  const auto optional = type->cast<c10::OptionalType>();
  return optional ? optional->getElementType() : type;
}

// ATen checks the tag of each boxed value as it unboxes, but indexes tables with enums unchecked.
void check_enum(const Argument& argument, const c10::Argument& parameter) {
  const auto integer_below = [&](auto limit) {
    return argument.kind == ArgumentKind::kInteger && argument.integer >= 0 &&
           argument.integer < static_cast<std::int64_t>(limit);
  };
  bool valid = true;
  switch (without_optional(parameter.real_type())->kind()) {
    case c10::TypeKind::ScalarTypeType:
      valid = argument.kind == ArgumentKind::kDType;
      break;
    case c10::TypeKind::LayoutType:
      valid = integer_below(1);  // Strided.
      break;
    case c10::TypeKind::MemoryFormatType:
      valid = integer_below(c10::MemoryFormat::NumOptions);
      break;
    default:
      break;
  }
  if (!valid && argument.kind != ArgumentKind::kNone) {
    throw Error(ErrorKind::kUnsupported, "a server does not accept this ", parameter.name());
  }
}

// Whether two layouts of the same sizes put each element in the same place.
bool same_order(const at::Tensor& tensor, const Layout& layout) {
  for (std::size_t axis = 0; axis < layout.sizes().size(); ++axis) {
    if (layout.sizes()[axis] > 1 && tensor.strides()[axis] != layout.strides()[axis]) return false;
  }
  return true;
}

void check_matches(const at::Tensor& tensor, const Layout& expected, const Signature& signature) {
  if (!tensor.defined() || tensor.layout() != at::kStrided ||
      tensor.scalar_type() != to_aten(expected.dtype()) ||
      tensor.sizes() != at::IntArrayRef(expected.sizes())) {
    throw Error(ErrorKind::kRuntime, "the client expected a result of ", expected, " but got ",
                tensor.defined() ? concat(result_layout(tensor)) : "none",
                blame_for_shapes(signature));
  }
}

// A kernel's warnings are for its client. They can quote that client's text and repeat without end,
// so they stay out of the log.
struct KeepWarnings final : c10::WarningHandler {
  explicit KeepWarnings(Call& of) : call(of) {}

  void process(const c10::Warning& warning) override {
    constexpr std::size_t kMostOfOneOp = 4;
    if (call.warnings.size() < kMostOfOneOp) call.warnings.push_back(warning.msg());
  }

  Call& call;
};

void adopt_settings(std::uint32_t settings) {
  static std::optional<std::uint32_t> in_force;
  if (std::exchange(in_force, settings) == settings) return;
  apply_settings(settings);
  // Every tensor that the backend makes is written at once.
  at::globalContext().setDeterministicFillUninitializedMemory(false);
}

// What runs in place of the dispatcher's choice, or null.
const c10::KernelFunction* find_own_kernel(const std::string& op, c10::Device device) {
  if (const c10::KernelFunction* const kernel = find_batch_norm_kernel(op)) return kernel;
  if (!device.is_cpu()) return nullptr;
  if (const c10::KernelFunction* const kernel = find_triangle_kernel(op)) return kernel;
  if (const c10::KernelFunction* const kernel = find_foreach_kernel(op)) return kernel;
  return find_portable_kernel(op);
}

// A capture fails for a kernel that waits for the GPU, but it doesn't notice one that keeps state
// on the host: a library's plans and staging, or the graph behind our own ops' state tensors.
bool keeps_host_state(const Signature& signature) {
  if (is_foreign_op(signature.op)) return true;  // For all that we know.
  if (signature.op == "teletensor::attention")
    return signature.outputs.size() != 2 || signature.outputs[1].has_value();
  return std::ranges::any_of(
      std::array{"teletensor::", "linalg", "fft", "cholesky", "solve", "aten::lu_", "qr", "ctc"},
      [&](const char* part) { return signature.op.find(part) != std::string::npos; });
}

// Since the GPU's generator was seeded. Attention without dropout, for one, draws nothing.
bool has_drawn(c10::Device device) {
  return at::globalContext().defaultGenerator(device).get_offset() != 0;
}

class TorchKernel final : public Kernel {
 public:
  TorchKernel(const Signature& signature, c10::Device device, Gpu* gpu)
      : signature_(signature),
        device_(device),
        gpu_(gpu),
        op_(find_op(signature.op)),
        own_kernel_(find_own_kernel(signature.op, device)),
        value_rule_(find_value_rule(op_.schema())),
        may_be_recorded_(gpu != nullptr && value_rule_ == nullptr && !keeps_host_state(signature)) {
    const auto& parameters = op_.schema().arguments();
    if (parameters.size() != signature.arguments.size() ||
        (signature.schema_digest && signature.schema_digest != digest_of(op_.schema()))) {
      if (is_foreign_op(signature.op)) throw missing_library_op(signature.op, concat(op_.schema()));
      throw Error(ErrorKind::kUnsupported, "on the server this op is ", op_.schema(),
                  ", from PyTorch " TORCH_VERSION "; ", kSameVersion);
    }
    for (std::size_t i = 0; i < parameters.size(); ++i) {
      const Argument& argument = signature.arguments[i];
      check_enum(argument, parameters[i]);
      constants_.push_back(constant(argument));
      const auto list = without_optional(parameters[i].type())->cast<c10::ListType>();
      if (argument.kind == ArgumentKind::kList && !list) {
        throw Error(ErrorKind::kType, parameters[i].name(), " can't be a list");
      }
      element_types_.push_back(list ? list->getElementType() : c10::TypePtr());
    }
    find_lookalikes();
  }

  void run(Call& call) override {
    translating_errors([&] {
      const c10::impl::ExcludeDispatchKeyGuard below_autograd(
          c10::autograd_dispatch_keyset_with_ADInplaceOrView);
      KeepWarnings warnings(call);
      const c10::WarningUtils::WarningHandlerGuard keeping(&warnings);
      if (c10::get_default_dtype_as_scalartype() != to_aten(signature_.default_float)) {
        c10::set_default_dtype(c10::scalarTypeToTypeMeta(to_aten(signature_.default_float)));
      }
      adopt_settings(signature_.settings);
      const bool is_seeded = signature_.seeded && !call.is_recorded;
      if (is_seeded) seed_device(device_, call.seed);
      Frame frame{call};
      torch::jit::Stack stack = box_arguments(frame);
      std::optional<ValueGuard> guard;
      if (value_rule_ != nullptr)
        value_rule_(guard.emplace(op_.schema(), stack, frame.sources, gpu_));
      own_kernel_ != nullptr ? own_kernel_->callBoxed(op_, {}, &stack) : op_.callBoxed(stack);
      for (const Mutated& mutated : frame.mutated) restore_layout(mutated);
      if (Check check = guard ? guard->finish() : nullptr) call.add_check(std::move(check));
      collect_results(stack, frame);
      call.can_be_recorded = may_be_recorded_ && !(is_seeded && has_drawn(device_));
    });
  }

 private:
  struct Mutated {
    at::Tensor tensor;
    const Layout* layout;
    std::int64_t offset;
  };

  struct Place {
    std::size_t argument;
    std::size_t operand;
  };

  // What one run has made so far.
  struct Frame {
    Call& call;
    std::size_t next_operand = 0;
    std::size_t next_output = 0;
    c10::SmallVector<Mutated, 2> mutated;
    c10::SmallVector<at::Tensor, 2> fresh;
    ValueGuard::Sources sources;
  };

  // None for the arguments that are made anew for each run.
  c10::IValue constant(const Argument& argument) const {
    switch (argument.kind) {
      case ArgumentKind::kBoolean:
        return argument.integer != 0;
      case ArgumentKind::kInteger:
        return argument.integer;
      case ArgumentKind::kIntegers:
        return argument.integers;
      case ArgumentKind::kText:
        return argument.text;
      case ArgumentKind::kDType:
        return to_aten(argument.dtype);
      case ArgumentKind::kDevice:
        return device_;
      default:
        return {};
    }
  }

  torch::jit::Stack box_arguments(Frame& frame) const {
    torch::jit::Stack stack;
    stack.reserve(constants_.size());
    for (std::size_t i = 0; i < constants_.size(); ++i) {
      const Argument& argument = signature_.arguments[i];
      if (argument.kind == ArgumentKind::kList) {
        c10::impl::GenericList list(element_types_[i]);
        list.reserve(argument.elements.size());
        for (const Argument& element : argument.elements) list.push_back(box(element, frame));
        stack.emplace_back(std::move(list));
      } else if (const std::optional<std::size_t> twin = earlier_twin(i, frame)) {
        ++frame.next_operand;
        if (argument.flags.access != Access::kRead)
          note_mutated(stack[*twin].toTensor(), argument, frame);
        stack.push_back(c10::IValue(stack[*twin]));
      } else {
        stack.push_back(constants_[i].isNone() ? box(argument, frame) : constants_[i]);
      }
    }
    return stack;
  }

  // Kernels ask whether two arguments are one tensor, as in `tril(x, out=x)`, and overrun their
  // memory if they are told that they are not.
  std::optional<std::size_t> earlier_twin(std::size_t place, const Frame& frame) const {
    for (const auto& [other, other_operand] : lookalikes_[place]) {
      const View own = std::get<View>(frame.call.operands[frame.next_operand]);
      const View theirs = std::get<View>(frame.call.operands[other_operand]);
      if (own.buffer != nullptr && own.buffer == theirs.buffer && own.offset == theirs.offset)
        return other;
    }
    return std::nullopt;
  }

  void find_lookalikes() {
    std::vector<Place> tensors;
    std::size_t operand = 0;
    for (const Argument& argument : signature_.arguments) {
      const std::size_t place = lookalikes_.size();
      std::vector<Place>& found = lookalikes_.emplace_back();
      if (argument.kind == ArgumentKind::kTensor) {
        std::ranges::copy_if(tensors, std::back_inserter(found), [&](const Place& earlier) {
          const Argument& other = signature_.arguments[earlier.argument];
          return other.layout() == argument.layout() &&
                 other.flags.conjugated == argument.flags.conjugated &&
                 other.flags.negated == argument.flags.negated;
        });
        tensors.push_back({place, operand});
      }
      operand += std::ranges::count_if(argument.elements, takes_operand) +
                 (takes_operand(argument) ? 1 : 0);
    }
  }

  static void note_mutated(const at::Tensor& tensor, const Argument& argument, Frame& frame) {
    frame.mutated.push_back({tensor, &argument.layout(), tensor.storage_offset()});
  }

  c10::IValue box(const Argument& argument, Frame& frame) const {
    const auto operand = [&]() -> const Operand& {
      return frame.call.operands[frame.next_operand++];
    };
    switch (argument.kind) {
      case ArgumentKind::kTensor:
        return tensor(argument, std::get<View>(operand()), frame);
      case ArgumentKind::kHostTensor:
        return host_tensor(argument, std::get<std::string_view>(operand()));
      case ArgumentKind::kFresh:
        return frame.fresh.emplace_back(at::empty({0}, options(argument.dtype)));
      case ArgumentKind::kBoolScalar:
        return std::get<bool>(operand());
      case ArgumentKind::kIntScalar:
        return std::get<std::int64_t>(operand());
      case ArgumentKind::kReal:
        return std::get<double>(operand());
      case ArgumentKind::kComplex:
        return c10::complex<double>(std::get<std::complex<double>>(operand()));
      default:
        return constant(argument);
    }
  }

  at::TensorOptions options(DType dtype) const { return at::device(device_).dtype(to_aten(dtype)); }

  at::Tensor allocate(const Layout& layout) const {
    return at::empty_strided(layout.sizes(), layout.strides(), options(layout.dtype()));
  }

  at::Tensor tensor(const Argument& argument, View view, Frame& frame) const {
    const auto offset = static_cast<std::int64_t>(view.offset);
    at::Tensor tensor =
        view.buffer == nullptr
            ? allocate(argument.layout())
            : static_cast<TorchBuffer*>(view.buffer)->view(argument.layout(), offset);
    if (value_rule_ != nullptr && view.buffer != nullptr)
      frame.sources.emplace_back(tensor, static_cast<TorchBuffer*>(view.buffer));
    if (argument.flags.conjugated) tensor._set_conj(true);
    if (argument.flags.negated) tensor._set_neg(true);
    if (argument.flags.access != Access::kRead) note_mutated(tensor, argument, frame);
    return tensor;
  }

  static at::Tensor host_tensor(const Argument& argument, std::string_view bytes) {
    const Layout& layout = argument.layout();
    at::Tensor tensor =
        at::detail::empty_strided_cpu(layout.sizes(), layout.strides(), to_aten(layout.dtype()));
    if (!bytes.empty()) std::memcpy(tensor.mutable_data_ptr(), bytes.data(), bytes.size());
    if (argument.integer != 0) tensor.unsafeGetTensorImpl()->set_wrapped_number(true);
    return tensor;
  }

  // Some kernels give an `out` tensor the strides that they prefer.
  void restore_layout(const Mutated& mutated) const {
    check_matches(mutated.tensor, *mutated.layout, signature_);
    if (same_order(mutated.tensor, *mutated.layout)) return;
    view_of(mutated.tensor.storage(), *mutated.layout, mutated.offset)
        .copy_(mutated.tensor.clone());
  }

  void collect_results(const torch::jit::Stack& stack, Frame& frame) const {
    for (std::size_t i = 0; i < stack.size(); ++i) {
      if (op_.schema().returns()[i].alias_info() == nullptr) collect(stack[i], frame);
    }
    for (const at::Tensor& fresh : frame.fresh) collect_tensor(fresh, frame);
    if (frame.next_output != signature_.outputs.size()) throw wrong_output_count();
  }

  Error wrong_output_count() const {
    return Error(ErrorKind::kRuntime, "the client expected another number of results",
                 blame_for_shapes(signature_));
  }

  void collect(const c10::IValue& value, Frame& frame) const {
    std::vector<Result>& results = frame.call.results;
    if (value.isTensor()) {
      collect_tensor(value.toTensor(), frame);
    } else if (value.isNone()) {
      collect_tensor({}, frame);
    } else if (value.isList()) {
      const auto elements = value.toListRef();
      if (!signature_.declares_outputs) {
        results.emplace_back(ListOf{static_cast<std::uint32_t>(elements.size())});
      }
      for (const c10::IValue& element : elements) collect(element, frame);
    } else if (value.isBool()) {
      results.emplace_back(value.toBool());
    } else if (value.isInt()) {
      results.emplace_back(value.toInt());
    } else {
      results.emplace_back(value.toDouble());
    }
  }

  void collect_tensor(const at::Tensor& tensor, Frame& frame) const {
    if (signature_.declares_outputs) {
      if (frame.next_output == signature_.outputs.size()) throw wrong_output_count();
      if (const auto& layout = signature_.outputs[frame.next_output++]) {
        adopt(tensor, *layout, frame.call);
      }
    } else if (tensor.defined()) {
      Layout layout = result_layout(tensor);
      adopt(tensor, layout, frame.call);
      frame.call.results.emplace_back(std::move(layout));
    } else {
      frame.call.results.emplace_back();
    }
  }

  // Takes over the result's memory if it is already what the client declared, or else copies it.
  void adopt(const at::Tensor& tensor, const Layout& layout, Call& call) const {
    check_matches(tensor, layout, signature_);
    // Memory that is already a buffer, of an input or of an earlier output, is not resizable.
    const bool usable = tensor.has_storage() && tensor.device() == device_ &&
                        (tensor.storage().resizable() || tensor.storage().use_count() == 1) &&
                        tensor.storage().nbytes() == layout.extent_bytes() &&
                        same_order(tensor, layout) && !tensor.is_conj() && !tensor.is_neg();
    call.outputs.push_back(std::make_unique<TorchBuffer>(
        usable ? tensor.storage() : allocate(layout).copy_(tensor).storage()));
  }

  const Signature& signature_;
  c10::Device device_;
  Gpu* gpu_;
  c10::OperatorHandle op_;
  const c10::KernelFunction* own_kernel_;
  ValueRule value_rule_;
  bool may_be_recorded_;
  std::vector<c10::IValue> constants_;
  std::vector<c10::TypePtr> element_types_;
  // For each argument, the earlier tensors that have the same layout.
  std::vector<std::vector<Place>> lookalikes_;
};

}  // namespace

// Making a tensor is a good part of a small op's time, and an optimizer's state is used in the same
// way by many ops of every step. A kernel may have changed the last one, or kept it.
at::Tensor TorchBuffer::view(const Layout& layout, std::int64_t offset) {
  constexpr int kViewsBeforeKeeping = 2;
  if (last_view_.defined() && last_view_.use_count() == 1 && !last_view_.is_conj() &&
      !last_view_.is_neg() && last_view_.storage().is_alias_of(storage) &&
      last_view_.scalar_type() == to_aten(layout.dtype()) &&
      last_view_.storage_offset() == offset &&
      last_view_.sizes() == at::IntArrayRef(layout.sizes()) &&
      last_view_.strides() == at::IntArrayRef(layout.strides()))
    return last_view_;
  at::Tensor made = view_of(storage, layout, offset);
  if (views_ == kViewsBeforeKeeping) return last_view_ = made;
  ++views_;
  return made;
}

std::unique_ptr<Buffer> allocate_buffer(c10::Device device, std::uint64_t size_bytes) {
  const auto options = at::device(device).dtype(at::kByte);
  return std::make_unique<TorchBuffer>(
      at::empty({static_cast<std::int64_t>(size_bytes)}, options).storage());
}

std::unique_ptr<Kernel> prepare_kernel(const Signature& signature, c10::Device device, Gpu* gpu) {
  at::internal::lazy_init_num_threads();
  if (signature.op.starts_with(ops::kPrefix)) return prepare_core_kernel(signature, device);
  return translating_errors([&] { return std::make_unique<TorchKernel>(signature, device, gpu); });
}

}  // namespace teletensor::libtorch
