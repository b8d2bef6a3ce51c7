#include "client/cpp/dispatch.h"

#include "shared/ops/call_writer.h"
#include "shared/ops/core/table.h"

namespace teletensor::detail {
namespace {

// Finds where a call runs, and the context of its results.
class Survey {
 public:
  Survey(std::string_view op, std::span<const Input> inputs, const Device* device)
      : op_(op), placed_(device != nullptr) {
    if (placed_) {
      device_ = &Internals::state(*device);
      context_ = &device->context();
    }
    for (const Input& input : inputs) {
      if (const auto* const tensor = std::get_if<const Tensor*>(&input.value)) {
        if ((*tensor)->defined()) note(**tensor);
      } else if (const auto* const target = std::get_if<const Target*>(&input.value)) {
        note((*target)->tensor);
      } else if (const auto* const list = std::get_if<const std::vector<Tensor>*>(&input.value)) {
        for (const Tensor& element : **list) note(element);
      }
    }
    if (device_ == nullptr) throw Error(ErrorKind::kValue, op, ": it needs at least one tensor");
  }

  const DevicePointer& device() const { return *device_; }
  const autodiff::Context& context() const { return *context_; }

 private:
  void note(const Tensor& tensor) {
    const TensorState& state = state_of(tensor);
    if (state.number) return;
    if (state.codes)
      throw Error(ErrorKind::kType, op_, ": it can't take ", describe(tensor),
                  "; dequantize it first");
    if (state.shape.size() > ops::kMaxCoreRank) {
      throw Error(ErrorKind::kValue, op_, ": ", describe(tensor), " has more than ",
                  ops::kMaxCoreRank, " axes; reshape it to fewer");
    }
    if (context_ == nullptr || is_stronger(state.context, *context_)) context_ = &state.context;
    if (device_ == nullptr) device_ = &state.storage->device;
    if (placed_ || *device_ == state.storage->device) return;
    throw Error(ErrorKind::kValue, op_, ": its tensors are on different devices, ", device()->name,
                " and ", state.storage->device->name, "; move one with to_device");
  }

  std::string_view op_;
  bool placed_;
  const DevicePointer* device_ = nullptr;
  const autodiff::Context* context_ = nullptr;
};

// Writes a call's signature, and collects its operands.
struct Encoder {
  void tensor(const Tensor& tensor, Access access) {
    if (!tensor.defined()) return writer.none();
    const TensorState& state = state_of(tensor);
    if (state.number) return (*this)(*state.number);
    writer.tensor({state.dtype, state.shape, state.strides}, {access}, StorageId::kEmpty, 0);
    const bool empty = std::ranges::find(state.shape, 0) != state.shape.end();
    call.operands.emplace_back(
        empty ? View{} : View{state.storage->buffer.get(), std::uint64_t(state.offset)});
  }

  void operator()(const Tensor* read) { tensor(*read, Access::kRead); }
  void operator()(const Target* target) { tensor(target->tensor, Access::kOverwrite); }
  void operator()(const Shape* integers) { writer.integers(*integers); }
  void operator()(std::int64_t integer) { writer.integer(integer); }
  void operator()(bool flag) { writer.boolean(flag); }
  void operator()(DType dtype) { writer.dtype(dtype); }

  void operator()(const std::vector<Tensor>* list) {
    writer.list(list->size());
    for (const Tensor& element : *list) tensor(element, Access::kRead);
  }

  void operator()(const Number& number) {
    if (const auto* const real = std::get_if<double>(&number.value)) {
      writer.real(0);
      call.operands.emplace_back(*real);
    } else {
      writer.int_scalar(0);
      call.operands.emplace_back(
          std::visit([](auto integral) { return std::int64_t(integral); }, number.value));
    }
  }

  CallWriter writer;  // Only for its signature.
  Call call;
};

std::shared_ptr<Plan> plan_for(const CallWriter& writer, DeviceState& device) {
  if (auto known = device.plans.find(writer.head())) return known;
  auto plan = std::make_shared<Plan>(Plan{Signature::decode(writer.signature())});
  const ops::Layouts outputs = ops::infer(plan->signature).outputs;
  plan->signature.outputs.assign(outputs.begin(), outputs.end());
  plan->signature.declares_outputs = true;
  plan->kernel = device.backend->prepare(plan->signature);
  device.plans.insert(writer.head(), plan);
  return plan;
}

}  // namespace

bool is_stronger(const autodiff::Context& a, const autodiff::Context& than) {
  const auto strength = [](const autodiff::Context& context) {
    return int(context.is_enabled()) + int(context.checkpointing());
  };
  return strength(a) > strength(than);
}

std::array<Tensor, 2> run_all(std::string_view op, std::span<const Input> inputs,
                              const Placement& placement) {
  check_limits();
  const Survey survey(op, inputs, placement.device);
  DeviceState& device = *survey.device();
  ByteWriter name;
  name.put_raw(ops::kPrefix);
  name.put_raw(op);
  Encoder encoder{
      CallWriter(name.view(), device.id, DType::kF32, placement.seed.has_value(), inputs.size())};
  encoder.call.operands.reserve(inputs.size());
  encoder.call.seed = placement.seed.value_or(0);
  for (const Input& input : inputs) std::visit(encoder, input.value);

  const std::shared_ptr<Plan> plan = plan_for(encoder.writer, device);
  for (const Input& input : inputs) {
    if (const auto* const target = std::get_if<const Target*>(&input.value))
      ++state_of((*target)->tensor).storage->version;
  }
  plan->kernel->run(encoder.call);
  std::array<Tensor, 2> outputs;
  for (std::size_t i = 0; i < plan->signature.outputs.size(); ++i) {
    if (const auto& layout = plan->signature.outputs[i]) {
      outputs.at(i) =
          adopt(survey.device(), std::move(encoder.call.outputs[i]), *layout, survey.context());
    }
  }
  return outputs;
}

}  // namespace teletensor::detail
