// This is a mixture of SwiGLU experts that are spread over owners, and sharded among each owner's
// replicas.
//
//   Experts own(ownership, mesh.experts.rank(), gate, up, down);
//   own.add_adapters({.rank = 8});
//   const Experts experts = mesh.data.shard(own);
//   Tensor y = mix(mesh, experts, tokens, route(mesh.all.gather(router)(tokens), 2));
#pragma once

#include "teletensor/sharding.h"

namespace teletensor::sharding {

// Rank r owns the experts from prefix[r] up to prefix[r + 1], which may be none.
class TELETENSOR_API Ownership {
 public:
  explicit Ownership(Shape prefix);
  static Ownership even(std::int64_t experts, std::int64_t world);

  const Shape& prefix() const { return prefix_; }
  std::int64_t world() const { return std::ssize(prefix_) - 1; }
  std::int64_t experts() const { return prefix_.back(); }
  std::int64_t first(std::int64_t rank) const;
  std::int64_t count(std::int64_t rank) const;
  std::int64_t owner_of(std::int64_t expert) const;

  bool operator==(const Ownership&) const = default;

 private:
  Shape prefix_;
};

struct LoraOptions {
  std::int64_t rank = 8;
  double alpha = 16;
  // Scales by alpha / sqrt(rank), in place of alpha / rank.
  bool rank_stabilized = false;
  DType dtype = DType::kF32;
};

// It adds scale * b (a x) to a projection. Both parameters have Role::kAdapter.
struct Adapter {
  nn::Parameter a;  // [experts, rank, inputs]
  nn::Parameter b;  // [experts, outputs, rank]
  double scale = 1;
};

// A matrix for each expert, as [experts, outputs, inputs]: floating or packed, and with or without
// an adapter.
struct TELETENSOR_API Projection : nn::Module {
  Projection(nn::Parameter floating) : base(std::move(floating)) {}
  Projection(const Tensor& floating) : base(nn::Parameter(floating)) {}
  Projection(const PackedTensor& packed) : base(nn::PackedParameter(packed)) {}

  void visit(nn::Visitor& visitor) const override;
  // Of the whole, also when it is sharded.
  const Shape& shape() const;
  DType dtype() const;

  // With `a` as a Linear starts, and `b` at zero. It freezes the base.
  void add_adapter(const LoraOptions& options = {});

  // The rows come expert by expert, `counts` of them for each.
  Tensor operator()(const Tensor& rows, const Shape& counts, bool adapted = true) const;

  std::variant<nn::Parameter, nn::PackedParameter> base;
  std::optional<Adapter> adapter;
};

// One owner's experts, each of which computes down(silu(gate x) * up x).
struct TELETENSOR_API Experts : nn::Module {
  // Of just this owner's E experts: gate and up are [E, I, H], and down is [E, H, I].
  Experts(Ownership owners, std::int64_t owner, Projection gates, Projection ups, Projection downs);
  // Dense, each expert starting as a Linear does.
  Experts(const Ownership& owners, std::int64_t owner, std::int64_t hidden, std::int64_t inner,
          const Device& device, DType dtype = DType::kF32);

  void visit(nn::Visitor& visitor) const override;
  void validate() const override;
  // [E, H, I], also when it is sharded.
  Shape dimensions() const;

  // To all three projections. Add them before sharding.
  void add_adapters(const LoraOptions& options = {});

  // [rows, H] to [rows, H]. The rows come expert by expert, `counts` of them for each.
  Tensor operator()(const Tensor& rows, const Shape& counts) const;

  Ownership ownership;
  std::int64_t rank;
  Projection gate, up, down;
  // Without them it computes as the original did. All ranks must choose alike.
  bool use_adapters = true;
};

struct Routing {
  Tensor experts;  // Integers of [tokens, k].
  Tensor weights;  // Floats of [tokens, k].
};

// Each token's k likeliest experts, from logits of [tokens, experts]. The weights are a softmax
// over all the experts, and with `normalize` add up to 1 for each token.
TELETENSOR_API Routing route(const Tensor& logits, std::int64_t k, bool normalize = true);

// Takes each token to the owners of its experts, and their results back. Autodiff follows both.
class TELETENSOR_API Dispatch {
 public:
  // Of [tokens, H], which may be no tokens. It reads back how many go where.
  Dispatch(Context owners, const Ownership& ownership, const Tensor& tokens,
           const Routing& routing);

  // What has come for this rank's experts, expert by expert, and how many rows each has.
  const Tensor& rows() const { return rows_; }
  const Shape& counts() const { return counts_; }

  // From a result for each of those rows, the weighted sum for each of this rank's tokens.
  Tensor combine(const Tensor& results) const;

 private:
  struct Traffic;

  Context owners_;
  std::shared_ptr<const Traffic> traffic_;
  Tensor order_;  // Which choice of which token each row that left is.
  Tensor weights_;
  Tensor rows_;
  Shape counts_;
};

// The whole layer: it dispatches, gathers the experts from `mesh.data`, computes and combines. With
// one data rank the experts need not be sharded.
TELETENSOR_API Tensor mix(const Mesh& mesh, const Experts& experts, const Tensor& tokens,
                          const Routing& routing);

}  // namespace teletensor::sharding
