#include "client/python/device/forward.h"

#include <ATen/MemoryOverlap.h>

#include "client/python/device/encoded_call.h"
#include "client/python/device/file_guard.h"
#include "client/python/device/local_ops.h"
#include "client/python/device/observer.h"
#include "client/python/device/optimizer_watch.h"
#include "client/python/device/profiling.h"
#include "client/python/device/python.h"
#include "client/python/device/registered_kernels.h"
#include "client/python/device/rollback.h"
#include "client/python/device/shapes.h"
#include "client/python/device/stopwatch.h"
#include "client/python/device/storages.h"
#include "client/python/device/unobserved.h"
#include "client/python/device/work.h"
#include "shared/backends/libtorch/allowlist.h"
#include "shared/backends/libtorch/portable_kernels.h"
#include "shared/backends/libtorch/types.h"
#include "shared/tensor/shape.h"

namespace teletensor::device {
namespace {

using Returns = c10::SmallVector<c10::IValue, 3>;
using Ids = c10::SmallVector<StorageId, 8>;

at::Tensor adopt_tensor(Device& device, StorageId id, const Layout& layout) {
  return libtorch::view_of(adopt_storage(device, id, layout.extent_bytes()), layout);
}

// The op's returns, given a source of the new ones.
template <class NextNew>
Returns assemble_returns(const Op& op, Arguments arguments, const NextNew& next_new) {
  Returns returns;
  for (std::size_t i = 0; i < op.returned_parameters.size(); ++i) {
    const std::optional<std::size_t>& parameter = op.returned_parameters[i];
    returns.push_back(parameter ? arguments[*parameter]
                                : next_new(op.handle.schema().returns()[i]));
  }
  return returns;
}

bool is_list(const c10::Argument& result) {
  return result.type()->kind() == c10::TypeKind::ListType;
}

Returns run(const Op& op, Arguments arguments, Device& device, EncodedCall& call, Plan& plan) {
  Ids ids(
      std::ranges::count_if(plan.outputs, [](const auto& output) { return output.has_value(); }));
  if (plan.output_bytes > 0) make_room(device, plan.output_bytes);
  {
    const Launch launch(device, op.name);
    device.stream().run(plan.signature, call.finish_operands(), {ids.data(), ids.size()});
  }

  const StorageId* id = ids.data();
  auto output = plan.outputs.begin();
  auto list_length = plan.list_lengths.begin();
  const auto next_tensor = [&] {
    const std::optional<Layout>& layout = *output++;
    return layout ? adopt_tensor(device, *id++, *layout) : at::Tensor();
  };
  Returns returns =
      assemble_returns(op, arguments, [&](const c10::Argument& result) -> c10::IValue {
        if (!is_list(result)) return next_tensor();
        c10::List<at::Tensor> list;
        for (std::size_t left = *list_length++; left > 0; --left) list.push_back(next_tensor());
        return list;
      });
  if (plan.output_bytes > 0) confirm_room(device);
  return returns;
}

// No fewer than the tensors that the op can return.
std::size_t most_outputs(const Op& op, Arguments arguments) {
  constexpr std::size_t kLongestLibraryList = 1024;
  std::size_t longest = libtorch::is_foreign_op(op.name) ? kLongestLibraryList : kMaxRank;
  std::size_t outs = 0;
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    if (arguments[i].isTensorList()) longest = std::max(longest, arguments[i].toListRef().size());
    if (op.parameters[i].is_out) for_each_tensor(arguments[i], [&](const at::Tensor&) { ++outs; });
  }
  for (const c10::Argument& result : op.handle.schema().returns())
    outs += is_list(result) ? longest : 1;
  return outs;
}

// The results of an op that the server was asked about, as values.
class Answer {
 public:
  Answer(Device& device, std::vector<Result> results, Ids ids)
      : device_(device), results_(std::move(results)), ids_(std::move(ids)) {}
  Answer(const Answer&) = delete;
  Answer& operator=(const Answer&) = delete;
  ~Answer() {
    for (; next_id_ < ids_.size(); ++next_id_) device_.connection->stream().release(ids_[next_id_]);
  }

  c10::IValue next(const c10::TypePtr& type) {
    if (const auto* const header = std::get_if<ListOf>(&results_.at(next_result_))) {
      ++next_result_;
      c10::impl::GenericList list(type->containedType(0));
      while (list.size() < header->length) list.push_back(next(list.elementType()));
      return list;
    }
    return std::visit([this](const auto& result) { return this->value(result); },
                      results_.at(next_result_++));
  }

 private:
  static c10::IValue value(std::monostate /*absent*/) { return at::Tensor(); }

  c10::IValue value(const Layout& layout) {
    TORCH_CHECK(next_id_ < ids_.size(), "the server returned too many tensors");
    return adopt_tensor(device_, ids_[next_id_++], layout);
  }

  static c10::IValue value(ListOf /*read by next*/) { return {}; }

  template <class Number>
  c10::IValue value(Number number) {
    return number;
  }

  Device& device_;
  std::vector<Result> results_;
  Ids ids_;
  std::size_t next_result_ = 0;
  std::size_t next_id_ = 0;
};

void refuse_in_capture(const Op& op, const Plan& plan) {
  if (client::Capture::current() == nullptr) return;
  const std::string call = Signature::decode(plan.signature.bytes).describe();
  if (op.data_dependent) {
    client::Capture::refuse(
        concat(call, ", whose result depends on values,"),
        "use torch.where or a mask of fixed size, or move it out of the capture");
  }
  client::Capture::refuse(call,
                          "its arguments don't fit, or its shape depends on their values; run "
                          "it before the capture to see which");
}

Returns ask(const Op& op, Arguments arguments, Device& device, Plan& plan) {
  refuse_in_capture(op, plan);
  EncodedCall call(op, arguments, device, /*fresh_outs=*/true);
  Ids ids(most_outputs(op, arguments));
  std::optional<Answer> received;
  observed(op.name, device, 0, [&] {
    const Launch launch(device, op.name);
    std::vector<Result> results =
        device.stream().ask(plan.signature, call.finish_operands(), {ids.data(), ids.size()});
    received.emplace(device, std::move(results), std::move(ids));
  });
  Answer& answer = *received;  // NOLINT(bugprone-unchecked-optional-access): or it has thrown
  Returns returns = assemble_returns(
      op, arguments, [&](const c10::Argument& result) { return answer.next(result.type()); });
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    if (!op.parameters[i].is_out) continue;
    for_each_tensor(arguments[i], [&](const at::Tensor& out) {
      const at::Tensor made = answer.next(c10::TensorType::get()).toTensor();
      if (out.sizes() != made.sizes()) resize_tensor(out, made.sizes(), made.strides());
      out.copy_(made);
    });
  }
  device.account().note_fit();
  confirm_room(device);
  return returns;
}

void measure(const Op& op, Arguments arguments, const Device& device, Plan& plan) {
  client::OpTime time;
  for (const c10::IValue& argument : arguments) {
    for_each_tensor(argument, [&](const at::Tensor& tensor) {
      time.add_tensor(libtorch::from_aten(tensor.scalar_type()), double(tensor.numel()));
    });
  }
  for (const std::optional<Layout>& output : plan.outputs) {
    if (!output) continue;
    time.add_tensor(output->dtype(), double(count_elements(output->sizes())));
    plan.output_bytes += std::int64_t(output->extent_bytes());
  }
  plan.signature.guessed_seconds = time.seconds(op.name, device.is_gpu());
}

std::shared_ptr<Plan> plan_for(const Op& op, Arguments arguments, Device& device,
                               const EncodedCall& call) {
  if (auto known = device.plans.find(call.key())) return known;
  auto plan = std::make_shared<Plan>(infer(op, arguments, device));
  measure(op, arguments, device, *plan);
  plan->signature.bytes =
      plan->route == Plan::Route::kRun
          ? call.writer().signature(plan->outputs)
          : EncodedCall(op, arguments, device, /*fresh_outs=*/true).writer().signature();
  device.plans.insert(call.key(), plan);
  return plan;
}

// The server's kernel can't check an `out` tensor that is made anew or resized for it.
void check_outs(const Op& op, Arguments arguments) {
  if (!op.is_elementwise && !op.rearranges && !op.data_dependent) return;  // Nor would it.
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    if (!op.parameters[i].is_out) continue;
    for_each_tensor(arguments[i], [&](const at::Tensor& out) {
      if (!has_trait(op.name, Trait::kResizesOutFirst)) at::assert_no_internal_overlap(out);
      for (std::size_t other = 0; other < arguments.size() && op.rearranges; ++other) {
        if (other == i) continue;
        for_each_tensor(arguments[other],
                        [&](const at::Tensor& input) { at::assert_no_overlap(out, input); });
      }
    });
  }
}

Returns dispatch(const Op& op, Arguments arguments, Device& device, bool resized = false) {
  Evaluation evaluation(op, arguments, device.stream().failures());
  EncodedCall call(op, arguments, device, /*fresh_outs=*/false);
  const std::shared_ptr<Plan> plan = plan_for(op, arguments, device, call);
  if (plan->route != Plan::Route::kRun || !plan->resizes.empty()) check_outs(op, arguments);
  if (plan->route != Plan::Route::kRun) return ask(op, arguments, device, *plan);
  if (plan->resizes.empty() || resized) {
    Returns returns = run(op, arguments, device, call, *plan);
    evaluation.finish({returns.data(), returns.size()});
    return returns;
  }
  const std::vector<at::Tensor> written = written_tensors(op, arguments);
  // Kernels refuse their arguments before they resize anything, so the op's own failure undoes
  // this.
  const PartOfNextOp resizing;
  for (const auto& [position, layout] : plan->resizes) {
    resize_tensor(written[position], layout.sizes(), layout.strides());
  }
  return dispatch(op, arguments, device, /*resized=*/true);
}

void move_indices(const Op& op, Arguments arguments) {
  if (!arguments[0].toTensor().is_privateuseone()) {
    throw Error(ErrorKind::kRuntime,
                "indices should be either on cpu or on the same device as the "
                "indexed tensor (cpu); move them with .cpu()");
  }
  const c10::Device target = arguments[0].toTensor().device();
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    if (!op.parameters[i].is_indices) continue;
    c10::impl::GenericList moved(arguments[i].toList().elementType());
    for (const c10::IValue& index : arguments[i].toListRef()) {
      const bool on_cpu =
          index.isTensor() && index.toTensor().defined() && index.toTensor().is_cpu();
      moved.push_back(on_cpu ? index.toTensor().to(target) : index);
    }
    arguments[i] = moved;
  }
}

// Describes its op on first use, which keeps `connect` quick.
class ForwardingKernel final : public c10::OperatorKernel {
 public:
  void operator()(const c10::OperatorHandle& handle, c10::DispatchKeySet /*keys*/,
                  torch::jit::Stack* stack) {
    // The tracer pauses inside each op that it records. It leaves out a few, such as convolution,
    // and records the ops that those are made of.
    using enum c10::DispatchKey;
    if (c10::impl::tls_is_dispatch_key_included(Tracer) &&
        handle.hasKernelForDispatchKey(CompositeExplicitAutograd))
      return handle.callBoxedForDispatchKey(CompositeExplicitAutograd, *stack);
    std::call_once(described_, [&] { op_ = std::make_unique<Op>(handle); });
    forward(*op_, *stack);
  }

 private:
  std::once_flag described_;
  std::unique_ptr<Op> op_;
};

// A kernel in Python runs here, as the ops that it calls. A compiled one is the server's to run.
void run_custom_op(const c10::OperatorHandle& handle, torch::jit::Stack& stack) {
  using enum c10::DispatchKey;
  const c10::DispatchKey key = handle.hasKernelForDispatchKey(CUDA) ? CUDA : CPU;
  if (!has_python_kernel(handle, key)) return forward(Op(handle), stack);
  run_guarded_in_python(handle.schema().name(),
                        [&] { handle.callBoxedForDispatchKey(key, stack); });
}

// For every other op: the server has the last word on which of ATen's it runs.
void ask_server(const c10::OperatorHandle& handle, torch::jit::Stack* stack) {
  if (libtorch::is_foreign_op(handle.schema().name())) return run_custom_op(handle, *stack);
  Op op(handle);
  op.data_dependent = true;
  forward(op, *stack);
}

// PyTorch prefers a composite kernel to a backend's fallback, so such ops are claimed by name. Sent
// whole, an op is one instruction, runs the server's best kernel, and is poisoned as one.
bool is_sent_undivided(const c10::OperatorHandle& op) {
  using c10::DispatchKey;
  const c10::FunctionSchema& schema = op.schema();
  if (!libtorch::is_allowed(schema.name()) || op.hasKernelForDispatchKey(DispatchKey::PrivateUse1))
    return false;
  // This PyTorch may have been built without CUDA, and so can't say which ops have a kernel there.
  if (op.hasKernelForDispatchKey(DispatchKey::CPU) ||
      libtorch::find_portable_kernel(concat(op.operator_name())) != nullptr) {
    return true;
  }
  if (op.hasKernelForDispatchKey(DispatchKey::CompositeImplicitAutograd)) return false;
  if (!op.hasKernelForDispatchKey(DispatchKey::CompositeExplicitAutograd) &&
      !op.hasKernelForDispatchKey(DispatchKey::CompositeExplicitAutogradNonFunctional)) {
    return true;  // It has only a GPU's kernel.
  }
  if (has_trait(schema.name(), Trait::kNeedsComposite)) return false;
  if (has_trait(schema.name(), Trait::kNeedsOwnKernel)) return true;
  // The other composites only allocate and fill, or call another overload.
  const auto& arguments = schema.arguments();
  if (schema.name().starts_with("aten::_foreach_"))
    return std::ranges::none_of(arguments, &c10::Argument::is_out);
  return !schema.is_mutable() && !schema.argumentIndexWithName("pin_memory");
}

}  // namespace

void finish_call(const Device& device) {
  has_used_device = true;
  if (is_blocking && client::Capture::current() == nullptr) device.stream().synchronize();
  trim_undo_log(device);
  issue_warnings();
}

void synchronize(const Device& device) {
  deliver_staged_results(*device.connection, /*with_receives=*/true);
  observed("synchronize", device, 0, [&] { device.stream().synchronize(); });
  trim_undo_log(device);
  issue_warnings();
}

void forward(const Op& op, torch::jit::Stack& stack) {
  const Stopwatch stopwatch;
  const std::size_t first = stack.size() - op.parameters.size();
  const Arguments arguments(stack.data() + first, op.parameters.size());
  if (op.portable_kernel != nullptr &&
      raising_in_python([&] { return device_of(arguments)->protocol() < 2; })) {
    const Unobserved unobserved;
    return op.portable_kernel->callBoxed(op.handle, {}, &stack);
  }
  Returns returns = raising_in_python([&] {
    observe_optimizers(/*is_thorough=*/!arguments.empty() && arguments[0].isList());
    if (op.has_indices) move_indices(op, arguments);
    const std::shared_ptr<Device> device = device_of(arguments);
    Returns made = dispatch(op, arguments, *device);
    finish_call(*device);
    return made;
  });
  stack.resize(first);
  for (c10::IValue& value : returns) stack.push_back(std::move(value));
}

void register_forwarded_ops(torch::Library& aten, torch::Library& fallback) {
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    const auto op = name.name.starts_with("aten::") ? dispatcher.findSchema(name) : std::nullopt;
    if (op && is_sent_undivided(*op)) {
      aten.impl(concat(name).c_str(),
                torch::CppFunction::makeFromBoxedFunctor(std::make_unique<ForwardingKernel>()));
    }
  }
  fallback.fallback(torch::CppFunction::makeFromBoxedFunction<ask_server>());
}

}  // namespace teletensor::device
