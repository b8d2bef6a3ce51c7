// Cutting parameters into slices, and gathering them.

#include "client/cpp/ops/checks.h"
#include "client/cpp/sharding/ranks.h"
#include "teletensor/sharding.h"

namespace teletensor::sharding {

using namespace detail;
using nn::NamedParameter;
using nn::Parameter;
using nn::Slicing;
using Parameters = std::vector<Parameter>;

namespace {

std::string label(const NamedParameter& named) {
  return named.name.empty() ? "the parameter" : "'" + printable(named.name) + "'";
}

// A parameter's values move as integers, which no device could round or take for a NaN.
Tensor as_bits(const Tensor& values) {
  const int size = info(values.dtype()).size_bytes;
  return reinterpreted(values, size == 1   ? DType::kU8
                               : size == 2 ? DType::kI16
                               : size == 4 ? DType::kI32
                                           : DType::kI64);
}

// In memory of its own, unless `may_alias`.
Tensor padded(const Tensor& flat, std::int64_t length, bool may_alias) {
  if (flat.numel() < length) return pad(flat, {{0, length - flat.numel()}});
  return may_alias ? flat : flat.clone();
}

Parameter cut(Ranks& ranks, const NamedParameter& named) {
  const Parameter& whole = named.parameter;
  require(whole.value().defined(), "shard", "the parameter is absent");
  require(!whole.slicing(), "shard", label(named), " is a shard already; gather it first");
  require(!whole.value().is_quantized(), "shard", label(named),
          " is quantized; dequantize it, or use a PackedTensor");
  if (const std::optional<Parameter> known = ranks.known_shard(whole)) return *known;
  const Slicing slicing{whole.shape(), ranks.rank(), ranks.world()};
  const std::int64_t length = slice_length(slicing);
  const Tensor bits = as_bits(whole.value().with_context({}));
  const Tensor own = bits[Slice(ranks.rank() * length, (ranks.rank() + 1) * length)];
  const Device& device = ranks.peer().device();
  const Tensor slice = padded(own.to_device(device), length, own.device() != device);
  const autodiff::Context& context = is_stronger(device.context(), whole.value().context())
                                         ? device.context()
                                         : whole.value().context();
  const Tensor value = reinterpreted(slice, whole.value().dtype()).with_context(context);
  Parameter shard = ModuleAccess::like(whole, value, slicing);
  shard.set(value);
  ModuleAccess::shard_key(shard) = ranks.key_for(named);
  ranks.remember(whole, shard);
  return shard;
}

void check_gathering(const Ranks& ranks, const NamedParameter& named) {
  const std::optional<Slicing>& slicing = named.parameter.slicing();
  if (!slicing)
    throw Error(ErrorKind::kValue, "gather: ", label(named), " is not a shard; shard it first");
  check_shard("gather", label(named), named.parameter);
  require(slicing->rank == ranks.rank() && slicing->world == ranks.world(), "gather", label(named),
          " is the shard of rank ", slicing->rank, " of ", slicing->world,
          ", but this context is rank ", ranks.rank(), " of ", ranks.world(),
          "; use the context that sharded it, or a checkpoint to change the world");
  const Device& device = ranks.peer().device();
  require(named.parameter.value().device() == device, "gather", label(named), " is on ",
          named.parameter.value().device(), ", but this rank's device is ", device);
}

// Ties the slices of all ranks, which are in `gathered`, to this rank's.
Tensor followed(const std::shared_ptr<Ranks>& ranks, const Parameter& shard, const Tensor& gathered,
                Manner manner) {
  state_of(gathered).storage->source =
      std::make_shared<Source>([ranks, manner, slice = Memo(shard.value())] {
        return ranks->guarded([&] {
          return all_gather(ranks->peer(), as_bits(slice.recall("gather")), manner).wait();
        });
      });
  const Tensor whole = gathered[Slice(0, count_elements(shard.shape()))].reshape(shard.shape());
  return follow("gather", shard.value(), whole,
                [ranks, manner, length = gathered.numel()](const Tensor& gradient) {
                  return ranks->guarded([&] {
                    const Tensor flat = padded(gradient.flatten(), length, true);
                    return reduce_scatter(ranks->peer(), flat, manner).wait();
                  });
                });
}

Parameters gather_all(const std::shared_ptr<Ranks>& ranks,
                      const std::vector<NamedParameter>& shards, bool for_inference) {
  for (const NamedParameter& named : shards) check_gathering(*ranks, named);
  Parameters wholes;
  wholes.reserve(shards.size());
  if (ranks->world() == 1 && !for_inference) {
    for (const NamedParameter& named : shards) {
      const Parameter& shard = named.parameter;
      wholes.push_back(ModuleAccess::like(shard, shard.value().reshape(shard.shape())));
    }
    return wholes;
  }
  // All are under way before the first is awaited.
  std::vector<std::pair<Manner, collective::Pending>> calls;
  calls.reserve(shards.size());
  for (const NamedParameter& named : shards) {
    Shape about = named.parameter.shape();
    about.push_back(ModuleAccess::shard_key(named.parameter));
    const Manner manner = ranks->next_manner(about);
    calls.emplace_back(manner, all_gather(ranks->peer(), as_bits(named.parameter.value()), manner));
  }
  for (const auto& [manner, call] : calls) {
    const Parameter& shard = shards[wholes.size()].parameter;
    const Tensor gathered =
        reinterpreted(call.wait(), shard.value().dtype()).with_context(shard.value().context());
    const Parameter& whole = wholes.emplace_back(ModuleAccess::like(
        shard, for_inference
                   ? gathered[Slice(0, count_elements(shard.shape()))].reshape(shard.shape())
                   : followed(ranks, shard, gathered, manner)));
    if (for_inference) whole.set_trainable(false);
  }
  return wholes;
}

}  // namespace

Parameter Context::shard(const Parameter& parameter) const {
  return state_->guarded([&] { return cut(*state_, {"", parameter}); });
}

Parameter Context::gather(const Parameter& shard) const {
  return state_->guarded([&] { return gather_all(state_, {{"", shard}}, false).front(); });
}

Parameter Context::gather_inference(const Parameter& shard) const {
  return state_->guarded([&] { return gather_all(state_, {{"", shard}}, true).front(); });
}

void Context::rebuild(const nn::Module& module, nn::Module& copy, Step step) const {
  state_->guarded([&] {
    ModuleAccess::validate(module);
    const std::vector<NamedParameter> all = module.named_parameters();
    if (step != Step::kShard)
      return ModuleAccess::rebind(module, copy, gather_all(state_, all, step != Step::kGather));
    Parameters shards;
    shards.reserve(all.size());
    for (const NamedParameter& named : all) shards.push_back(cut(*state_, named));
    ModuleAccess::rebind(module, copy, shards);
    ModuleAccess::validate(copy);
  });
}

}  // namespace teletensor::sharding
