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
  const Parameter& unsharded = named.parameter;
  require(unsharded.value().defined(), "shard", "the parameter is absent");
  require(!unsharded.slicing(), "shard", label(named), " is a shard already; gather it first");
  require(!unsharded.value().is_quantized(), "shard", label(named),
          " is quantized; dequantize it, or use a PackedTensor");
  if (const std::optional<Parameter> known = ranks.known_shard(unsharded)) return *known;
  const Slicing slicing{unsharded.shape(), ranks.rank(), ranks.world()};
  const std::int64_t length = slice_length(slicing);
  const Tensor bits = as_bits(unsharded.value().with_context({}));
  const Tensor own = bits[Slice(ranks.rank() * length, (ranks.rank() + 1) * length)];
  const Device& device = ranks.peer().device();
  const Tensor slice = padded(own.to_device(device), length, own.device() != device);
  const autodiff::Context& context = is_stronger(device.context(), unsharded.value().context())
                                         ? device.context()
                                         : unsharded.value().context();
  const Tensor value = reinterpreted(slice, unsharded.value().dtype()).with_context(context);
  Parameter shard = ModuleAccess::like(unsharded, value, slicing);
  shard.set(value);
  ModuleAccess::shard_key(shard) = ranks.key_for(named);
  ranks.remember(unsharded, shard);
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
                CallOptions call_options) {
  state_of(gathered).storage->source =
      std::make_shared<Source>([ranks, call_options, slice = SavedTensor(shard.value())] {
        return ranks->guarded([&] {
          return all_gather(ranks->peer(), as_bits(slice.recall("gather")), call_options).wait();
        });
      });
  const Tensor unsharded = gathered[Slice(0, count_elements(shard.shape()))].reshape(shard.shape());
  return follow("gather", shard.value(), unsharded,
                [ranks, call_options, length = gathered.numel()](const Tensor& gradient) {
                  return ranks->guarded([&] {
                    const Tensor flat = padded(gradient.flatten(), length, true);
                    return reduce_scatter(ranks->peer(), flat, call_options).wait();
                  });
                });
}

Parameters gather_all(const std::shared_ptr<Ranks>& ranks,
                      const std::vector<NamedParameter>& shards, bool for_inference) {
  for (const NamedParameter& named : shards) check_gathering(*ranks, named);
  Parameters unsharded_parameters;
  unsharded_parameters.reserve(shards.size());
  if (ranks->world() == 1 && !for_inference) {
    for (const NamedParameter& named : shards) {
      const Parameter& shard = named.parameter;
      unsharded_parameters.push_back(
          ModuleAccess::like(shard, shard.value().reshape(shard.shape())));
    }
    return unsharded_parameters;
  }
  // All are under way before the first is awaited.
  std::vector<std::pair<CallOptions, collective::Pending>> calls;
  calls.reserve(shards.size());
  for (const NamedParameter& named : shards) {
    Shape about = named.parameter.shape();
    about.push_back(ModuleAccess::shard_key(named.parameter));
    const CallOptions call_options = ranks->next_call_options(about);
    calls.emplace_back(call_options,
                       all_gather(ranks->peer(), as_bits(named.parameter.value()), call_options));
  }
  for (const auto& [call_options, call] : calls) {
    const Parameter& shard = shards[unsharded_parameters.size()].parameter;
    const Tensor gathered =
        reinterpreted(call.wait(), shard.value().dtype()).with_context(shard.value().context());
    const Parameter& unsharded = unsharded_parameters.emplace_back(ModuleAccess::like(
        shard, for_inference
                   ? gathered[Slice(0, count_elements(shard.shape()))].reshape(shard.shape())
                   : followed(ranks, shard, gathered, call_options)));
    if (for_inference) unsharded.set_trainable(false);
  }
  return unsharded_parameters;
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
