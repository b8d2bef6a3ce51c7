// Matrix products, softmax, the norms and attention.

#include "shared/ops/core/neural.h"

#include <cmath>

#include "client/cpp/ops/checks.h"

namespace teletensor {

using namespace detail;

namespace {

Tensor plain(const Tensor& x) { return x.is_quantized() ? dequantize(x) : x; }

// The matrices repeated over a batch.
Tensor over_batch(const Tensor& x, Shape batch) {
  batch.insert(batch.end(), x.shape().end() - 2, x.shape().end());
  return x.expand(std::move(batch));
}

// Of two equal batches. A quantized side is saved as it is, and dequantized again when needed.
Tensor multiply_matrices(const Tensor& a, const Tensor& b) {
  return record(
      "matmul", Cost::kCostly, ops::kOther, {a, b},
      [](const Tensors& in) { return run("matmul", {plain(in[0]), plain(in[1])}); },
      [](const Saved& s) {
        return Tensors{s.wants(0) ? multiply_matrices(s.grad, plain(s.b()).transpose()) : Tensor(),
                       s.wants(1) ? multiply_matrices(plain(s.a()).transpose(), s.grad) : Tensor()};
      });
}

Tensor along_axis(std::string_view op, const Tensor& x, std::int64_t axis,
                  Tensor (*gradient)(const Tensor& grad, const Tensor& y, std::int64_t axis)) {
  const Tensor fibers = at_least_1d(x);
  axis = axis_of(op, fibers, axis);
  return record(
             op, Cost::kCheap, ops::kOutput, {fibers},
             [op, axis](const Tensors& in) { return run(op, {in[0], axis}); },
             [gradient, axis](const Saved& s) {
               return Tensors{
                   gradient(widened(s.grad), widened(s.y()), axis).astype(s.grad.dtype())};
             })
      .reshape(x.shape());
}

Tensor softmax_gradient(const Tensor& grad, const Tensor& y, std::int64_t axis) {
  return y * (grad - sum(grad * y, axis, true));
}

// Of the input, the weight and the bias.
Tensors norm_gradients(const Saved& s, double epsilon, bool centre) {
  const DType dtype = s.grad.dtype();
  const auto centred = [centre](const Tensor& x) { return centre ? x - mean(x, -1, true) : x; };
  const Tensor x = centred(widened(s.x()));
  const Tensor scale = rsqrt(mean(x * x, -1, true) + epsilon);
  const Tensor normal = x * scale;
  const Tensor grad = widened(s.grad);
  Tensors gradients = {{}, s.wants(1) ? (grad * normal).astype(dtype) : Tensor(), s.grad};
  if (s.wants(0)) {
    const Tensor weighted = s.b().defined() ? grad * s.b() : grad;
    gradients[0] =
        ((centred(weighted) - (normal * mean(weighted * normal, -1, true))) * scale).astype(dtype);
  }
  return gradients;
}

// The probabilities are computed again, so the forward pass need not keep them.
Tensors attention_gradients(const Saved& s, bool causal, double scale) {
  const Tensor queries = widened(s.inputs[0]);
  const Tensor keys = widened(s.inputs[1]);
  const Tensor& mask = s.inputs[3];
  const Tensor grad = widened(s.grad);
  Tensor scores = matmul(queries, keys.transpose()) * scale;
  if (mask.defined())
    scores = mask.dtype() == DType::kBool ? where(mask, scores, -INFINITY) : scores + mask;
  if (causal) {
    const Tensor later =
        arange(keys.size(-2), grad.device()) > arange(queries.size(-2), grad.device()).unsqueeze(1);
    scores = where(later, -INFINITY, scores);
  }
  const Tensor shares = where(scores == -INFINITY, 0, softmax(scores, -1));
  const Tensor of_scores =
      softmax_gradient(matmul(grad, widened(s.inputs[2]).transpose()), shares, -1);
  Tensors gradients = {s.wants(0) ? matmul(of_scores, keys) * scale : Tensor(),
                       s.wants(1) ? matmul(of_scores.transpose(), queries) * scale : Tensor(),
                       s.wants(2) ? matmul(shares.transpose(), grad) : Tensor(),
                       s.wants(3) ? of_scores : Tensor()};
  for (Tensor& gradient : gradients) {
    if (gradient.defined()) gradient = gradient.astype(s.grad.dtype());
  }
  return gradients;
}

}  // namespace

Tensor matmul(const Tensor& a, const Tensor& b) {
  require(a.rank() > 0 && b.rank() > 0, "matmul", "each side needs an axis: ", Listed{a.shape()},
          " x ", Listed{b.shape()});
  require(a.size(-1) == b.size(b.rank() == 1 ? 0 : -2), "matmul",
          "inner sizes differ: ", Listed{a.shape()}, " x ", Listed{b.shape()});
  if (b.rank() == 1) return matmul(a, b.unsqueeze(1)).squeeze(-1);
  if (a.rank() == 1) return matmul(a.unsqueeze(0), b).squeeze(-2);
  // One tall product, and the gradient of b needs no sum over the batch.
  if (b.rank() == 2)
    return multiply_matrices(a.flatten(0, -2), b)
        .reshape(with_axis(a.shape(), a.rank() - 1, b.size(1)));
  const Shape batch = naming("matmul", [&] {
    return broadcast_shapes(ops::batch_of(a.shape()), ops::batch_of(b.shape()));
  });
  return multiply_matrices(over_batch(a, batch), over_batch(b, batch));
}

Tensor linear(const Tensor& x, const Tensor& weight, const Tensor& bias) {
  require(weight.rank() == 2 && x.rank() > 0 && x.size(-1) == weight.size(1), "linear",
          "the input ", Described{x}, " doesn't fit the weight ", Described{weight},
          ", which is [outputs, inputs]");
  Tensor product = matmul(x, weight.transpose());
  if (!bias.defined()) return product;
  require(bias.shape() == Shape{weight.size(0)}, "linear", "the bias ", Described{bias},
          " doesn't fit the weight ", Described{weight});
  return product + bias;
}

Tensor softmax(const Tensor& x, std::int64_t axis) {
  return along_axis("softmax", x, axis, softmax_gradient);
}

Tensor log_softmax(const Tensor& x, std::int64_t axis) {
  return along_axis("log_softmax", x, axis,
                    [](const Tensor& grad, const Tensor& y, std::int64_t along) {
                      return grad - (exp(y) * sum(grad, along, true));
                    });
}

Tensor layer_norm(const Tensor& x, const Tensor& weight, const Tensor& bias, double epsilon) {
  return record(
      "layer_norm", Cost::kCheap, ops::kFirst | ops::kSecond, {x, weight, bias},
      [epsilon](const Tensors& in) {
        return run("layer_norm", {in[0], Number(epsilon), in[1], in[2]});
      },
      [epsilon](const Saved& s) { return norm_gradients(s, epsilon, true); });
}

Tensor rms_norm(const Tensor& x, const Tensor& weight, double epsilon) {
  return record(
      "rms_norm", Cost::kCheap, ops::kInputs, {x, weight},
      [epsilon](const Tensors& in) { return run("rms_norm", {in[0], Number(epsilon), in[1]}); },
      [epsilon](const Saved& s) { return norm_gradients(s, epsilon, false); });
}

Tensor attention(const Tensor& queries, const Tensor& keys, const Tensor& values,
                 const AttentionOptions& options) {
  Tensors inputs = {queries, keys, values};
  Shape batch;
  for (const Tensor& input : inputs) {
    require(input.rank() >= 2, "attention", Described{input}, " is not [..., positions, depth]");
    batch =
        naming("attention", [&] { return broadcast_shapes(batch, ops::batch_of(input.shape())); });
  }
  for (Tensor& input : inputs) input = over_batch(input, batch);
  const Shape scores = with_axis(inputs[0].shape(), batch.size() + 1, keys.size(-2));
  inputs.push_back(options.mask.defined()
                       ? naming("attention's mask", [&] { return options.mask.expand(scores); })
                       : Tensor());
  const double scale =
      options.scale.value_or(1 / std::sqrt(double(std::max<std::int64_t>(queries.size(-1), 1))));
  return record(
      "attention", Cost::kCostly, ops::kInputs, inputs,
      [causal = options.causal, scale](const Tensors& in) {
        return run("attention", {in[0], in[1], in[2], in[3], causal, Number(scale)});
      },
      [causal = options.causal, scale](const Saved& s) {
        return attention_gradients(s, causal, scale);
      });
}

Tensor dropout(const Tensor& x, double probability, Generator& generator) {
  require_floats("dropout", x);
  require(probability >= 0 && probability <= 1, "dropout", "the probability ", probability,
          " is not between 0 and 1");
  if (probability == 0) return x;
  return where(bernoulli(probability, x.shape(), x.device(), generator), 0,
               x * (probability < 1 ? 1 / (1 - probability) : 0));
}

}  // namespace teletensor
