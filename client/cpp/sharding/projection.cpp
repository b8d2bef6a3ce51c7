// Products of rows with their experts' matrices. Each is one op to autodiff, however the rows fall,
// so every rank's backward pass needs the same weights in the same order.

#include <cmath>
#include <numeric>

#include "client/cpp/ops/checks.h"
#include "client/cpp/packed/products.h"
#include "teletensor/experts.h"

namespace teletensor::sharding {

using namespace detail;

namespace {

// Calls `visit(expert, rows)` for each expert that has rows.
template <class Visit>
void each_group(const Shape& counts, const Visit& visit) {
  std::int64_t first = 0;
  for (std::int64_t expert = 0; expert < std::ssize(counts); first += counts[expert++]) {
    if (counts[expert] > 0) visit(expert, Slice(first, first + counts[expert]));
  }
}

// Joins the `multiply(rows, expert)`, each of which is that wide.
template <class Multiply>
Tensor by_expert(const Tensor& x, const Shape& counts, std::int64_t width,
                 const Multiply& multiply) {
  Tensors parts;
  each_group(counts,
             [&](std::int64_t expert, Slice rows) { parts.push_back(multiply(x[rows], expert)); });
  if (parts.empty()) return zeros({0, width}, x.device(), x.dtype());
  return parts.size() == 1 ? parts.front() : concatenate(parts);
}

Tensor times_matrices(const Tensor& x, const Tensor& matrices, const Shape& counts) {
  return by_expert(x, counts, matrices.size(2), [&](const Tensor& rows, std::int64_t expert) {
    return matmul(rows, matrices[expert]);
  });
}

Tensor weight_gradient(const Saved& s, const Shape& counts) {
  Tensor gradient = zeros(s.shape(1), s.grad.device(), s.grad.dtype());
  each_group(counts, [&](std::int64_t expert, Slice rows) {
    gradient[expert].copy_from(matmul(s.grad[rows].transpose(), s.a()[rows]));
  });
  return gradient;
}

Tensor grouped_linear(const Tensor& x, const Tensor& weight, const Shape& counts) {
  return record(
      "grouped_linear", Cost::kCostly, ops::kOther, {x, weight},
      [counts](const Tensors& in) {
        return times_matrices(in[0], in[1].transpose(), counts)
            .with_context(in[is_stronger(in[1].context(), in[0].context()) ? 1 : 0].context());
      },
      [counts](const Saved& s) {
        return Tensors{s.wants(0) ? times_matrices(s.grad, s.b(), counts) : Tensor(),
                       s.wants(1) ? weight_gradient(s, counts) : Tensor()};
      });
}

Tensor grouped_linear(const Tensor& x, const PackedTensor& weight, const Shape& counts) {
  const auto each = [counts](auto multiply, std::size_t axis) {
    return [=](const Tensor& all, const PackedTensor& matrices) {
      return by_expert(all, counts, matrices.shape()[axis],
                       [&](const Tensor& rows, std::int64_t expert) {
                         return multiply(rows, matrices[expert]);
                       });
    };
  };
  return record_packed("grouped_linear", x, weight, each(packed_forward, 1),
                       each(packed_backward, 2));
}

const nn::Parameter& any_part(const Projection& projection) {
  const auto* const packed = std::get_if<nn::PackedParameter>(&projection.base);
  return packed != nullptr ? packed->codes : std::get<nn::Parameter>(projection.base);
}

}  // namespace

void Projection::visit(nn::Visitor& visitor) const {
  std::visit([&](const auto& weight) { visitor("weight", weight); }, base);
  if (adapter) visitor("lora_A", adapter->a)("lora_B", adapter->b);
}

const Shape& Projection::shape() const {
  const auto* const packed = std::get_if<nn::PackedParameter>(&base);
  return packed != nullptr ? packed->layout.shape : any_part(*this).shape();
}

DType Projection::dtype() const {
  const auto* const packed = std::get_if<nn::PackedParameter>(&base);
  return packed != nullptr ? packed->layout.dtype : any_part(*this).value().dtype();
}

void Projection::add_adapter(const LoraOptions& options) {
  constexpr std::string_view kOp = "add_adapter";
  const nn::Parameter& weight = any_part(*this);
  require(!adapter, kOp, "the projection has one already");
  require(!weight.slicing(), kOp, "the projection is sharded; add adapters before sharding");
  require(shape().size() == 3, kOp, Listed{shape()}, " is not [experts, outputs, inputs]");
  require(options.rank > 0 && std::isfinite(options.alpha), kOp,
          "its rank must be positive and its alpha finite");
  require(kFloats.contains(options.dtype), kOp, "it needs a float dtype, not ", options.dtype);
  const Device device = weight.value().device();
  const auto rank = double(options.rank);
  const Tensor a = initial_weights({shape()[0], options.rank, shape()[2]}, shape()[2], device);
  const Tensor b = zeros({shape()[0], shape()[1], options.rank}, device, options.dtype);
  adapter = {nn::Parameter(a.astype(options.dtype), nn::Role::kAdapter),
             nn::Parameter(b, nn::Role::kAdapter),
             options.alpha / (options.rank_stabilized ? std::sqrt(rank) : rank)};
  weight.set_trainable(false);
}

Tensor Projection::operator()(const Tensor& rows, const Shape& counts, bool adapted) const {
  constexpr std::string_view kOp = "Projection";
  const Shape& sizes = shape();
  require(sizes.size() == 3 && rows.rank() == 2 && rows.size(1) == sizes[2], kOp, "the rows ",
          Described{rows}, " don't fit ", Listed{sizes}, ", which is [experts, outputs, inputs]");
  require(std::ssize(counts) == sizes[0] &&
              std::ranges::all_of(counts, [](std::int64_t count) { return count >= 0; }) &&
              std::accumulate(counts.begin(), counts.end(), std::int64_t{0}, checked_add) ==
                  rows.size(0),
          kOp, "the counts ", Listed{counts}, " don't split ", rows.size(0), " rows among ",
          sizes[0], " experts");
  if (rows.dtype() != dtype() || rows.is_quantized()) {
    throw Error(ErrorKind::kType, kOp, ": the rows are ", describe(rows), ", but the weights are ",
                dtype(), "; convert one with astype");
  }
  const auto* const packed = std::get_if<nn::PackedParameter>(&base);
  Tensor y = packed != nullptr ? grouped_linear(rows, packed->value(), counts)
                               : grouped_linear(rows, any_part(*this), counts);
  if (!adapter || !adapted) return y;
  const Tensor& a = adapter->a;
  const Tensor low = grouped_linear(rows.astype(a.dtype()), a, counts) * adapter->scale;
  return (y + grouped_linear(low, adapter->b, counts)).astype(y.dtype());
}

}  // namespace teletensor::sharding
