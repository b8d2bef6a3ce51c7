#include "teletensor/optimizers.h"

#include <cmath>

#include "client/connection/uninterrupted.h"
#include "client/cpp/devices/remote.h"
#include "client/cpp/nn/internals.h"
#include "client/cpp/ops/checks.h"

namespace teletensor::nn {

using namespace detail;

namespace {

// Null for a local device. It has taken back the steps that the failures thrown so far have
// overtaken.
client::UndoLog* undo_log_of(const Tensor& value) {
  if (value.device().kind() != DeviceKind::kRemote) return nullptr;
  client::UndoLog& log = connection_of(*Internals::state(value.device()))->undo_log();
  log.update();
  return &log;
}

}  // namespace

Optimizer::Optimizer(const std::vector<Parameter>& parameters, std::size_t moments)
    : moments_(moments) {
  for (const Parameter& parameter : parameters) {
    if (parameter.value().defined() && places_.try_emplace(parameter.id(), slots_.size()).second)
      slots_.push_back({{}, parameter});
  }
  require(!slots_.empty(), "Optimizer",
          "it got no parameters; does the module's `visit` list them?");
}

std::size_t Optimizer::place_of(const Parameter& parameter) const {
  require(has(parameter), "Optimizer", "that parameter is not one of its own");
  return places_.at(parameter.id());
}

Optimizer::State Optimizer::state(const Parameter& parameter) const {
  const Slot& slot = slots_[place_of(parameter)];
  undo_log_of(slot.parameter.value());
  const std::int64_t steps = slot.steps - *slot.skipped;
  return {steps > 0 ? slot.moments : Tensors(), steps};
}

void Optimizer::set_state(const Parameter& parameter, State state) {
  Slot& slot = slots_[place_of(parameter)];
  const Tensor& value = slot.parameter.value();
  const auto fits = [&](const Tensor& moment) {
    return moment.shape() == value.shape() && moment.dtype() == moment_dtype(value.dtype());
  };
  require(state.steps >= 0 && state.moments.size() == (state.steps > 0 ? moments_ : 0) &&
              std::ranges::all_of(state.moments, fits),
          "Optimizer::set_state", "after its first step, ", Described{value}, " needs ", moments_,
          " moments of its shape in ", moment_dtype(value.dtype()));
  slot.moments = std::move(state.moments);
  slot.steps = state.steps;
  slot.skipped = std::make_shared<std::atomic<std::int64_t>>();
}

void Optimizer::step(const autodiff::Gradients& gradients) {
  validate();
  const autodiff::NoGrad unrecorded;
  std::vector<Slot*> due;
  std::vector<Device> unconfirmed;
  std::vector<Tensors> moments;
  for (Slot& slot : slots_) {
    const Tensor& value = slot.parameter.value();
    if (!gradients.contains(value)) continue;
    due.push_back(&slot);
    Tensors& own = moments.emplace_back(slot.moments);
    if (own.size() == moments_ && (own.empty() || own.front().device() == value.device())) continue;
    for (Tensor& moment : own) moment = moment.to_device(value.device());
    while (own.size() < moments_)
      own.push_back(zeros(value.shape(), value.device(), moment_dtype(value.dtype())));
    if (std::ranges::find(unconfirmed, value.device()) == unconfirmed.end())
      unconfirmed.push_back(value.device());
  }
  require(!due.empty(), "Optimizer::step",
          "none of its parameters has a gradient; are they frozen, or were they moved or loaded "
          "after the forward pass?");
  // State that a server had no room for would spoil every later step, so new state waits to be
  // sure.
  for (const Device& device : unconfirmed) device.synchronize();
  for (const Slot* const slot : due) {
    const Device device = slot->parameter.value().device();
    const client::UndoLog* const log = undo_log_of(slot->parameter.value());
    if (log == nullptr) continue;
    if (log->is_full()) device.synchronize();
    connection_of(*Internals::state(device))->stream().commit();
  }
  check_limits();
  // A deadline that passes from here on is thrown by the next call.
  const client::Uninterrupted uninterrupted;
  for (std::size_t i = 0; i < due.size(); ++i) {
    Slot& slot = *due[i];
    const Tensor& value = slot.parameter.value();
    slot.moments = std::move(moments[i]);
    slot.steps += 1 - slot.skipped->exchange(0);
    if (client::UndoLog* const log = undo_log_of(value))
      log->remember([skipped = slot.skipped](std::uint64_t /*position*/) { ++*skipped; });
    value.copy_from(update(widened(value), widened(gradients[value]), slot));
  }
}

Sgd::Sgd(const std::vector<Parameter>& parameters, const SgdOptions& settings)
    : Optimizer(parameters, settings.momentum != 0 ? 1 : 0),
      options(settings),
      has_momentum_(settings.momentum != 0) {
  validate();
}

void Sgd::validate() const {
  require(options.learning_rate >= 0 && options.momentum >= 0 && options.weight_decay >= 0, "Sgd",
          "the learning rate, momentum and weight decay can't be negative");
  require(has_momentum_ || (options.momentum == 0 && !options.nesterov), "Sgd",
          "it was made without momentum; give it one from the start");
}

Tensor Sgd::update(const Tensor& value, Tensor gradient, const Slot& slot) const {
  if (options.weight_decay != 0) gradient = gradient + (value * options.weight_decay);
  if (has_momentum_) {
    const Tensor velocity = (slot.moments[0] * options.momentum) + gradient;
    slot.moments[0].copy_from(velocity);
    gradient = options.nesterov ? gradient + (velocity * options.momentum) : velocity;
  }
  return value - (gradient * options.learning_rate);
}

AdamW::AdamW(const std::vector<Parameter>& parameters, const AdamWOptions& settings)
    : Optimizer(parameters, 2), options(settings) {
  validate();
}

void AdamW::validate() const {
  require(options.learning_rate >= 0 && options.epsilon >= 0 && options.weight_decay >= 0, "AdamW",
          "the learning rate, epsilon and weight decay can't be negative");
  require(options.beta1 >= 0 && options.beta1 < 1 && options.beta2 >= 0 && options.beta2 < 1,
          "AdamW", "the betas must be at least 0 and less than 1");
}

Tensor AdamW::update(const Tensor& value, Tensor gradient, const Slot& slot) const {
  const auto blend = [](const Tensor& moment, double beta, const Tensor& latest) {
    Tensor blended = (moment * beta) + (latest * (1 - beta));
    moment.copy_from(blended);
    return blended;
  };
  const auto correction = [&](double beta) { return 1 - std::pow(beta, double(slot.steps)); };
  const Tensor mean = blend(slot.moments[0], options.beta1, gradient);
  const Tensor spread =
      sqrt(blend(slot.moments[1], options.beta2, gradient * gradient) / correction(options.beta2)) +
      options.epsilon;
  const double rate = options.learning_rate;
  return (value * (1 - (rate * options.weight_decay))) -
         (mean / spread * (rate / correction(options.beta1)));
}

}  // namespace teletensor::nn
