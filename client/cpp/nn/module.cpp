#include <set>

#include "client/cpp/ops/checks.h"
#include "teletensor/distributed.h"
#include "teletensor/nn.h"

namespace teletensor::nn {

using namespace detail;

namespace {

bool can_be_marked(const Tensor& value) {
  return value.defined() && value.requires_grad() && collective::is_available(value.device());
}

}  // namespace

Parameter::Parameter() : state_(std::make_shared<State>()) {}

Parameter::Parameter(const Tensor& value) : Parameter() {
  static std::atomic<std::uint64_t> last_id = 0;
  state_->id = ParameterId(++last_id);
  set(value);
}

void Parameter::set(const Tensor& value) const {
  require(id() != ParameterId(), "Parameter::set",
          "this parameter is absent; assign it a Parameter(value)");
  const bool learns = state_->trainable && kFloats.contains(value.dtype()) &&
                      !value.is_quantized() && value.device().kind() != DeviceKind::kCapture;
  const Tensor old = std::exchange(state_->value, learns ? value.require_grad() : value.detach());
  if (can_be_marked(old)) {
    const auto marked = distributed::params(old);
    state_->mark = marked ? std::optional(marked->param_id) : std::nullopt;
  }
  if (const auto mark = state_->mark; mark && can_be_marked(state_->value))
    distributed::mark(state_->value, *mark);
}

void Parameter::set_trainable(bool trainable) const {
  if (std::exchange(state_->trainable, trainable) != trainable && value().defined()) set(value());
}

Visitor& Visitor::operator()(const std::string& name, const Parameter& parameter) {
  if (parameter.value().defined()) found_.push_back({prefix_ + name, parameter});
  return *this;
}

Visitor& Visitor::operator()(const std::string& name, const Module& child) {
  const std::string outer = std::exchange(prefix_, prefix_ + name + ".");
  child.visit(*this);
  prefix_ = outer;
  return *this;
}

std::vector<NamedParameter> Module::named_parameters() const {
  Visitor visitor;
  visit(visitor);
  std::set<ParameterId> ids;
  std::set<std::string> names;
  std::vector<NamedParameter> distinct;
  for (const NamedParameter& named : visitor.found_) {
    require(names.insert(named.name).second, "Module::visit", "two parameters are named '",
            printable(named.name), "'");
    if (ids.insert(named.parameter.id()).second) distinct.push_back(named);
  }
  return distinct;
}

std::vector<Parameter> Module::parameters() const {
  std::vector<Parameter> all;
  for (const NamedParameter& named : named_parameters()) all.push_back(named.parameter);
  return all;
}

TensorsByName Module::state() const {
  TensorsByName values;
  for (const auto& [name, parameter] : named_parameters())
    values[name] = parameter.value().detach();
  return values;
}

namespace {

// A server reports a failed upload only to a wait, and the old values must last until then.
void replace_all(const std::vector<Parameter>& parameters, const Tensors& values) {
  std::vector<Device> waited;
  for (const Tensor& value : values) {
    if (std::ranges::find(waited, value.device()) == waited.end())
      waited.emplace_back(value.device()).synchronize();
  }
  for (std::size_t i = 0; i < parameters.size(); ++i) parameters[i].set(values[i]);
}

}  // namespace

void Module::to_device(const Device& device) const {
  const std::vector<Parameter> all = parameters();
  Tensors moved;
  for (const Parameter& parameter : all) {
    const Tensor value = parameter.value().detach();
    moved.push_back(
        (device.kind() == DeviceKind::kCapture ? value.with_context({}) : value).to_device(device));
  }
  replace_all(all, moved);
}

void Module::load_state(const TensorsByName& state, bool allow_extra) const {
  Visitor visitor;
  visit(visitor);
  // A tied parameter may be stored under any of its names.
  std::map<ParameterId, Tensor> sources;
  std::set<std::string> known;
  for (const auto& [name, parameter] : visitor.found_) {
    known.insert(name);
    const auto found = state.find(name);
    if (found == state.end()) continue;
    require(found->second.shape() == parameter.value().shape(), "load_state", "'", printable(name),
            "' is ", Described{found->second}, ", but the module's is ",
            Described{parameter.value()});
    sources.try_emplace(parameter.id(), found->second);
  }
  for (const auto& [name, parameter] : visitor.found_) {
    require(sources.contains(parameter.id()), "load_state", "there is no value for '",
            printable(name), "'");
  }
  for (const auto& [name, value] : state) {
    require(allow_extra || known.contains(name), "load_state", "the module has no '",
            printable(name), "'; pass allow_extra to ignore it");
  }

  const std::vector<Parameter> all = parameters();
  Tensors loaded;
  for (const Parameter& parameter : all) {
    const Tensor& old = parameter.value();
    const Tensor source = sources.at(parameter.id()).with_context({});
    const Tensor value = source.to_device(old.device()).astype(old.dtype());
    loaded.push_back((state_of(value).storage == state_of(source).storage ? value.clone() : value)
                         .with_context(old.context()));
  }
  replace_all(all, loaded);
}

void Module::set_trainable(bool trainable) const {
  for (const Parameter& parameter : parameters()) parameter.set_trainable(trainable);
}

}  // namespace teletensor::nn
