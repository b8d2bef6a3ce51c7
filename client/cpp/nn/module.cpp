#include <set>

#include "client/cpp/nn/internals.h"
#include "client/cpp/ops/checks.h"

namespace teletensor {

using namespace detail;

void detail::confirm(const Tensors& values) {
  std::vector<Device> waited;
  for (const Tensor& value : values) {
    if (std::ranges::find(waited, value.device()) == waited.end())
      waited.emplace_back(value.device()).synchronize();
  }
}

void ModuleAccess::validate(const nn::Module& module) {
  nn::Visitor visitor;
  visitor.on_child_ = &nn::Module::validate;
  visitor("", module);
}

void ModuleAccess::rebind(const nn::Module& module, nn::Module& copy,
                          const std::vector<nn::Parameter>& parameters) {
  std::map<nn::ParameterId, const nn::Parameter*> by_id;
  for (const nn::Parameter& parameter : parameters) by_id[parameter.id()] = &parameter;
  std::set<const nn::Parameter*> originals;
  nn::Visitor visitor;
  visitor.on_parameter_ = [&](const nn::Parameter& handle) { originals.insert(&handle); };
  module.visit(visitor);
  visitor.on_parameter_ = [&](const nn::Parameter& handle) {
    require(!originals.contains(&handle) && by_id.contains(handle.id()), "sharding",
            "a copy of the module doesn't have its own handles to the same parameters; hold "
            "parameters and children by value, not by pointer");
    // It is a member of the copy, which is not const.
    const_cast<nn::Parameter&>(handle) = *by_id[handle.id()];
  };
  copy.visit(visitor);
}

namespace nn {
namespace {

bool is_among(const Parameter& parameter, Selection which) {
  if (which == Selection::kAll) return true;
  if (which == Selection::kFloats)
    return parameter.role() != Role::kPacked && kFloats.contains(parameter.value().dtype());
  return parameter.role() == (which == Selection::kPacked ? Role::kPacked : Role::kAdapter);
}

// The old values must last until the new ones are sure.
void replace_all(const std::vector<Parameter>& parameters, const Tensors& values) {
  confirm(values);
  for (std::size_t i = 0; i < parameters.size(); ++i) parameters[i].set(values[i]);
}

void refuse_shard(std::string_view op, const NamedParameter& named) {
  require(!named.parameter.slicing(), op, "'", printable(named.name),
          "' is a shard; use a checkpoint, or the module that gather_inference returns");
}

}  // namespace

Visitor& Visitor::operator()(const std::string& name, const Parameter& parameter,
                             std::optional<Rows> rows) {
  if (!parameter.value().defined()) return *this;
  if (on_parameter_) {
    on_parameter_(parameter);
  } else {
    found_.push_back({prefix_ + name, parameter, rows ? rows : rows_});
  }
  return *this;
}

Visitor& Visitor::operator()(const std::string& name, const Module& child,
                             std::optional<Rows> rows) {
  if (on_child_) on_child_(child);
  const std::string outer = std::exchange(prefix_, prefix_ + name + ".");
  const std::optional<Rows> outer_rows = std::exchange(rows_, rows ? rows : rows_);
  child.visit(*this);
  prefix_ = outer;
  rows_ = outer_rows;
  return *this;
}

std::vector<NamedParameter> Module::named_parameters(Selection which) const {
  Visitor visitor;
  visit(visitor);
  std::set<ParameterId> ids;
  std::set<std::string> names;
  std::vector<NamedParameter> distinct;
  for (const NamedParameter& named : visitor.found_) {
    require(names.insert(named.name).second, "Module::visit", "two parameters are named '",
            printable(named.name), "'");
    if (ids.insert(named.parameter.id()).second && is_among(named.parameter, which))
      distinct.push_back(named);
  }
  return distinct;
}

std::vector<Parameter> Module::parameters(Selection which) const {
  std::vector<Parameter> all;
  for (const NamedParameter& named : named_parameters(which)) all.push_back(named.parameter);
  return all;
}

TensorsByName Module::state() const {
  TensorsByName values;
  for (const NamedParameter& named : named_parameters()) {
    refuse_shard("Module::state", named);
    values[named.name] = named.parameter.value().detach();
  }
  return values;
}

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
  for (const NamedParameter& named : visitor.found_) refuse_shard("load_state", named);
  for (const auto& [name, parameter, rows] : visitor.found_) {
    known.insert(name);
    const auto found = state.find(name);
    if (found == state.end()) continue;
    require(found->second.shape() == parameter.value().shape(), "load_state", "'", printable(name),
            "' is ", Described{found->second}, ", but the module's is ",
            Described{parameter.value()});
    sources.try_emplace(parameter.id(), found->second);
  }
  for (const auto& [name, parameter, rows] : visitor.found_) {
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

}  // namespace nn
}  // namespace teletensor
