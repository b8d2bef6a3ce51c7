#include <cmath>

#include "client/cpp/ops/checks.h"
#include "teletensor/nn.h"

namespace teletensor::nn {

using namespace detail;

namespace {

// From [batch, positions, parts * width] to [parts, batch, heads, positions, depth].
Tensor by_head(const MultiHeadAttention& layer, const Tensor& x, std::int64_t first_part,
               std::int64_t parts) {
  const std::int64_t width = layer.in_weight.shape()[1];
  require(x.rank() == 3 && x.size(2) == width, "MultiHeadAttention", Described{x},
          " is not [batch, positions, ", width, "]");
  const Slice rows(first_part * width, (first_part + parts) * width);
  const auto part = [&](const Tensor& stacked) { return parts == 3 ? stacked : stacked[rows]; };
  return linear(x, part(layer.in_weight), part(layer.in_bias))
      .reshape({x.size(0), x.size(1), parts, layer.heads, width / layer.heads})
      .permute({2, 0, 3, 1, 4});
}

Tensor joined_heads(const Tensor& x) { return x.transpose(1, 2).flatten(2); }

}  // namespace

Linear::Linear(std::int64_t inputs, std::int64_t outputs, const Device& device, bool with_bias)
    : weight(initial_weights({outputs, inputs}, inputs, device)),
      bias(with_bias ? Parameter(initial_weights({outputs}, inputs, device)) : Parameter()) {}

Conv::Conv(std::int64_t inputs, std::int64_t outputs, const Shape& kernel, const Device& device,
           ConvOptions settings, bool with_bias)
    : options(std::move(settings)) {
  require(options.groups > 0 && inputs % options.groups == 0 && outputs % options.groups == 0,
          "Conv", inputs, " inputs and ", outputs, " outputs don't split into ", options.groups,
          " groups");
  Shape shape = {outputs, inputs / options.groups};
  shape.insert(shape.end(), kernel.begin(), kernel.end());
  const std::int64_t each = count_elements(Sizes(shape).subspan(1));
  weight = Parameter(initial_weights(shape, each, device));
  if (with_bias) bias = Parameter(initial_weights({outputs}, each, device));
}

Embedding::Embedding(std::int64_t entries, std::int64_t width, const Device& device)
    : weight(randn({entries, width}, device)) {}

Tensor Embedding::operator()(const Tensor& indices) const { return embedding(weight, indices); }

Tensor KvCache::attend(const Tensor& queries, const Tensor& keys, const Tensor& values) {
  require(!is_recorded(keys) && !is_recorded(values), "KvCache",
          "autodiff can't follow it; decode under autodiff::NoGrad");
  const std::int64_t added = keys.size(-2);
  require(queries.size(-2) == added && values.size(-2) == added, "KvCache", Described{queries},
          ", ", Described{keys}, " and ", Described{values}, " differ in their positions");
  const std::int64_t total = length_ + added;
  const auto append = [&](Tensor& store, const Tensor& more) {
    const auto with_length = [&](std::int64_t length) {
      return with_axis(more.shape(), more.rank() - 2, length);
    };
    if (!store.defined()) store = zeros(with_length(0), more.device(), more.dtype());
    require(store.shape() == with_length(store.size(-2)), "KvCache", Described{more},
            " doesn't match what the cache holds; use a new one");
    // Doubling keeps the copying linear in the length.
    if (store.size(-2) < total) store = pad(store, {{0, (2 * total) - store.size(-2)}, {0, 0}});
    store.slice(-2, {length_, total}).copy_from(more);
    return store.slice(-2, {0, total});
  };
  AttentionOptions options{.causal = length_ == 0};
  if (length_ > 0 && added > 1)
    options.mask =
        arange(total, keys.device()) <= arange(length_, total, 1, keys.device()).unsqueeze(1);
  Tensor result = attention(queries, append(keys_, keys), append(values_, values), options);
  length_ = total;
  return result;
}

MultiHeadAttention::MultiHeadAttention(std::int64_t width, std::int64_t head_count,
                                       const Device& device)
    : heads(head_count), out(width, width, device) {
  require(heads > 0 && width > 0 && width % heads == 0, "MultiHeadAttention", "the width ", width,
          " doesn't split into ", heads, " heads");
  // Xavier's bound, which is sqrt(6 / (4 * width)).
  in_weight = Parameter(initial_weights({3 * width, width}, width, device) * std::sqrt(1.5));
  in_bias = Parameter(zeros({3 * width}, device));
  out.bias.set(zeros({width}, device));
}

Tensor MultiHeadAttention::operator()(const Tensor& x, const AttentionOptions& options) const {
  const Tensor parts = by_head(*this, x, 0, 3);
  return out(joined_heads(attention(parts[0], parts[1], parts[2], options)));
}

Tensor MultiHeadAttention::operator()(const Tensor& x, KvCache& cache) const {
  const Tensor parts = by_head(*this, x, 0, 3);
  return out(joined_heads(cache.attend(parts[0], parts[1], parts[2])));
}

Tensor MultiHeadAttention::cross(const Tensor& x, const Tensor& memory,
                                 const AttentionOptions& options) const {
  const Tensor parts = by_head(*this, memory, 1, 2);
  return out(joined_heads(attention(by_head(*this, x, 0, 1)[0], parts[0], parts[1], options)));
}

Tensor cross_entropy(const Tensor& logits, const Tensor& targets,
                     const CrossEntropyOptions& options) {
  constexpr std::string_view kOp = "cross_entropy";
  require_floats(kOp, logits);
  const Tensor classes = as_indices(kOp, targets);
  require(logits.rank() > 0 && without_axis(logits.shape(), logits.rank() - 1) == targets.shape(),
          kOp, "the logits ", Described{logits}, " need the shape of the targets ",
          Described{targets}, ", and then the classes");
  const double smoothing = options.label_smoothing;
  require(smoothing >= 0 && smoothing <= 1, kOp, "the label smoothing ", smoothing,
          " is not between 0 and 1");
  const Tensor logs = log_softmax(widened(logits), -1);
  const Tensor counted = classes != options.ignore_index;
  Tensor each = gather(logs, -1, where(counted, classes, 0).unsqueeze(-1)).squeeze(-1);
  if (smoothing > 0) each = (each * (1 - smoothing)) + (mean(logs, -1) * smoothing);
  return (-sum(where(counted, each, 0)) / sum(counted)).astype(logits.dtype());
}

}  // namespace teletensor::nn
