// Who owns which experts, and one owner's share of them.

#include "teletensor/experts.h"

#include "client/cpp/ops/checks.h"
#include "client/cpp/sharding/ranks.h"
#include "shared/ops/core/packed.h"

namespace teletensor::sharding {

using namespace detail;

namespace {

constexpr std::string_view kOp = "Experts";

void check_adapter(std::string_view name, const Projection& projection) {
  if (!projection.adapter) return;
  const auto& [a, b, scale] = *projection.adapter;
  const Shape& sizes = projection.shape();
  const std::int64_t rank = a.shape().size() == 3 ? a.shape()[1] : 0;
  require(rank > 0 && a.shape() == Shape{sizes[0], rank, sizes[2]} &&
              b.shape() == Shape{sizes[0], sizes[1], rank},
          kOp, "the adapter of ", name, " has A of ", Listed{a.shape()}, " and B of ",
          Listed{b.shape()}, ", which are not [E, r, in] and [E, out, r] for ", Listed{sizes});
  require(kFloats.contains(a.value().dtype()) && a.value().dtype() == b.value().dtype(), kOp,
          "the adapter of ", name, " needs one float dtype, not ", a.value().dtype(), " and ",
          b.value().dtype());
  require(a.role() == nn::Role::kAdapter && b.role() == nn::Role::kAdapter, kOp, "the adapter of ",
          name, " needs parameters with Role::kAdapter");
}

std::string topology_of(const nn::Parameter& parameter) {
  const std::optional<nn::Slicing>& slicing = parameter.slicing();
  return slicing ? concat("the shard of rank ", slicing->rank, " of ", slicing->world) : "whole";
}

Tensor dense(const Ownership& owners, std::int64_t owner, std::int64_t outputs, std::int64_t inputs,
             const Device& device, DType dtype) {
  require(outputs > 0 && inputs > 0, kOp, "H and I must be positive");
  return initial_weights({owners.count(owner), outputs, inputs}, inputs, device).astype(dtype);
}

}  // namespace

Ownership::Ownership(Shape prefix) : prefix_(std::move(prefix)) {
  require(prefix_.size() >= 2 && prefix_.front() == 0, "Ownership", Listed{prefix_},
          " must start at 0, and have an end for each rank, as {0, 4, 8} has for two");
  const auto fall = std::ranges::is_sorted_until(prefix_);
  if (fall == prefix_.end()) return;
  throw Error(ErrorKind::kValue, "Ownership: ", Listed{prefix_}, " decreases from ", fall[-1],
              " to ", *fall, "; give running totals of the ranks' experts");
}

Ownership Ownership::even(std::int64_t experts, std::int64_t world) {
  require(experts >= 0 && world > 0 && std::cmp_less_equal(world, collective::kMaxPeers),
          "Ownership", experts, " experts can't be spread over ", world, " ranks");
  Shape prefix(world + 1);
  for (std::int64_t rank = 0; rank <= world; ++rank)
    prefix[rank] = (rank * (experts / world)) + std::min(rank, experts % world);
  return Ownership(std::move(prefix));
}

std::int64_t Ownership::first(std::int64_t rank) const {
  if (rank >= 0 && rank < world()) return prefix_[rank];
  throw Error(ErrorKind::kIndex, "Ownership: there is no rank ", rank, " in ", Listed{prefix_},
              ", whose ranks are 0 to ", world() - 1);
}

std::int64_t Ownership::count(std::int64_t rank) const {
  const std::int64_t begin = first(rank);
  return prefix_[rank + 1] - begin;
}

std::int64_t Ownership::owner_of(std::int64_t expert) const {
  if (expert < 0 || expert >= experts())
    throw Error(ErrorKind::kIndex, "Ownership: there is no expert ", expert, " among ", experts());
  return std::ranges::upper_bound(prefix_, expert) - prefix_.begin() - 1;
}

Experts::Experts(Ownership owners, std::int64_t owner, Projection gates, Projection ups,
                 Projection downs)
    : ownership(std::move(owners)),
      rank(owner),
      gate(std::move(gates)),
      up(std::move(ups)),
      down(std::move(downs)) {
  Experts::validate();
}

Experts::Experts(const Ownership& owners, std::int64_t owner, std::int64_t hidden,
                 std::int64_t inner, const Device& device, DType dtype)
    // In braces, so that they draw their random numbers in this order.
    : Experts{owners, owner, dense(owners, owner, inner, hidden, device, dtype),
              dense(owners, owner, inner, hidden, device, dtype),
              dense(owners, owner, hidden, inner, device, dtype)} {}

void Experts::visit(nn::Visitor& visitor) const {
  const nn::Rows own{ownership.first(rank), ownership.experts()};
  visitor("gate", gate, own)("up", up, own)("down", down, own);
}

void Experts::validate() const {
  const Shape& sizes = gate.shape();
  require(sizes.size() == 3, kOp, "gate must have 3 axes, [E, I, H], but is ", Listed{sizes});
  require(sizes[0] == ownership.count(rank), kOp, "gate has ", sizes[0], " experts, but rank ",
          rank, " owns ", ownership.count(rank), " under ", Listed{ownership.prefix()},
          "; pass just its own");
  require(sizes[1] > 0 && sizes[2] > 0, kOp, "H and I must be positive, but gate is ",
          Listed{sizes});
  require(up.shape() == sizes, kOp, "up must be ", Listed{sizes}, ", as gate is, but is ",
          Listed{up.shape()});
  const Shape reverse = {sizes[0], sizes[2], sizes[1]};
  require(down.shape() == reverse, kOp, "down must be [E, H, I], which is ", Listed{reverse},
          ", but is ", Listed{down.shape()});
  if (!ops::kPackedFloats.contains(gate.dtype())) {
    throw Error(ErrorKind::kType, kOp, ": they must be float16, bfloat16 or float32, not ",
                gate.dtype());
  }
  if (up.dtype() != gate.dtype() || down.dtype() != gate.dtype()) {
    throw Error(ErrorKind::kType, kOp, ": gate, up and down must have one dtype, not ",
                gate.dtype(), ", ", up.dtype(), " and ", down.dtype(),
                "; convert them with astype");
  }
  check_adapter("gate", gate);
  check_adapter("up", up);
  check_adapter("down", down);

  const std::vector<nn::NamedParameter> all = named_parameters();
  const nn::NamedParameter& first = all.front();
  for (const nn::NamedParameter& named : all) {
    const Tensor& value = named.parameter.value();
    require(!value.is_quantized(), kOp, named.name, " is quantized; use a PackedTensor");
    require(value.device() == first.parameter.value().device(), kOp,
            "they must be on one device, but ", first.name, " is on ",
            first.parameter.value().device(), " and ", named.name, " on ", value.device());
    require(topology_of(named.parameter) == topology_of(first.parameter), kOp,
            "they must have one data topology, but ", first.name, " is ",
            topology_of(first.parameter), " and ", named.name, " is ",
            topology_of(named.parameter));
    check_shard(kOp, named.name, named.parameter);
  }
}

Shape Experts::dimensions() const {
  validate();
  return down.shape();
}

void Experts::add_adapters(const LoraOptions& options) {
  require(!gate.adapter && !up.adapter && !down.adapter, "add_adapters", "it has some already");
  for (Projection* const projection : {&gate, &up, &down}) projection->add_adapter(options);
}

Tensor Experts::operator()(const Tensor& rows, const Shape& counts) const {
  // Apart, since the order of a backward pass follows that of the ops, and must be the same for
  // ranks from any compiler.
  const Tensor gated = silu(gate(rows, counts, use_adapters));
  return down(gated * up(rows, counts, use_adapters), counts, use_adapters);
}

}  // namespace teletensor::sharding
