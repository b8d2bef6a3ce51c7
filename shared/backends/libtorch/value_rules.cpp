// What each op requires of its values. These are the ops whose CUDA kernels assert on a value, or
// read past a tensor because of one, with their backward ops: those run too before a failed forward
// op is known to have failed. A failure has the type and the wording of the CPU's kernel. Arguments
// that a kernel refuses by their shape or dtype are left for it to refuse.

#include <ATen/ExpandUtils.h>
#include <ATen/ops/where.h>
#include <ATen/ops/zeros_like.h>
#include <c10/util/accumulate.h>

#include <limits>
#include <map>

#include "shared/backends/libtorch/compiled_graphs.h"
#include "shared/backends/libtorch/value_guard.h"

namespace teletensor::libtorch {
namespace {

using at::Scalar;
using at::Tensor;
using enum ErrorKind;
using Complaint = ValueGuard::Complaint;

constexpr double kInfinity = std::numeric_limits<double>::infinity();

enum class Negatives : std::uint8_t { kRefused, kFromEnd };

bool is_index(const Tensor& tensor) {
  return tensor.defined() &&
         (tensor.scalar_type() == at::kLong || tensor.scalar_type() == at::kInt);
}

ValueGuard::Bounds indices_into(std::int64_t size, Negatives negatives = Negatives::kRefused) {
  return {negatives == Negatives::kFromEnd ? -double(size) : 0, double(size - 1)};
}

void bound(ValueGuard& guard, const char* name, const ValueGuard::Bounds& bounds,
           Complaint complaint, ValueGuard::Axes axes = {0, 0}) {
  const Tensor values = guard.tensor(name);
  if (is_index(values))
    guard.argument(name) = guard.within(values, bounds, std::move(complaint), axes);
}

Complaint out_of_bounds(ErrorKind kind, std::int64_t axis, std::int64_t size) {
  return [=](const Scalar& index) {
    return Error(kind, "index ", index.toLong(), " is out of bounds for dimension ", axis,
                 " with size ", size);
  };
}

Complaint out_of_range(ErrorKind kind, std::int64_t axis, std::int64_t size) {
  return [=](const Scalar& index) {
    return Error(kind,
                 "index out of range in self: ", out_of_bounds(kind, axis, size)(index).what());
  };
}

// x[i, j], and the assignment to it. A mask takes as many axes as it has.
void advanced_indexing(ValueGuard& guard) {
  const Tensor self = guard.tensor("self");
  const c10::impl::GenericList indices = guard.argument("indices").toList();
  for (const c10::IValue& index : guard.argument("indices").toListRef()) {
    if (index.isTensor() && index.toTensor().numel() == 0) return;
  }
  std::int64_t axis = 0;
  for (std::size_t i = 0; i < indices.size() && axis < self.dim() && self.numel() > 0; ++i) {
    const Tensor index = indices.get(i).isTensor() ? indices.get(i).toTensor() : Tensor();
    if (is_index(index)) {
      const std::int64_t size = self.size(axis);
      indices.set(i, guard.within(index, indices_into(size, Negatives::kFromEnd),
                                  out_of_bounds(kIndex, axis, size), {axis, 1}));
    }
    axis += index.defined() && !is_index(index) ? index.dim() : 1;
  }
}

// The ops that take `self`, `dim` and `index`.
template <ErrorKind kKind, auto kComplaint = out_of_bounds,
          Negatives kNegatives = Negatives::kRefused>
void along_axis(ValueGuard& guard) {
  const Tensor self = guard.tensor("self");
  const std::int64_t axis = c10::maybe_wrap_dim(guard.argument("dim").toInt(), self.dim());
  const std::int64_t size = self.dim() == 0 ? 1 : self.size(axis);
  if (self.numel() == 0 && size > 0) return;
  bound(guard, "index", indices_into(size, kNegatives), kComplaint(kKind, axis, size), {axis, 1});
}

void index_select(ValueGuard& guard) {
  const Tensor self = guard.tensor("self");
  const bool is_empty = self.dim() > 1 && self.size(guard.argument("dim").toInt()) == 0;
  if (is_empty && guard.tensor("index").numel() > 0)
    throw Error(kRuntime, "index_select(): self indexing axis dim should be positive");
  along_axis<kIndex, out_of_range>(guard);
}

void flat_indexing(ValueGuard& guard) {
  const Tensor self = guard.tensor("self");
  if (self.numel() == 0) return;
  const auto complaint = [count = self.numel()](const Scalar& index) {
    return Error(kIndex, "out of range: tried to access index ", index.toLong(), " on a tensor of ",
                 count, " elements.");
  };
  bound(guard, "index", indices_into(self.numel(), Negatives::kFromEnd), complaint,
        {0, std::max<std::int64_t>(self.dim(), 1)});
}

std::int64_t rows_of_table(ValueGuard& guard) {
  if (guard.has("num_weights")) return guard.argument("num_weights").toInt();
  const Tensor& weight = guard.tensor("weight");
  return weight.dim() > 0 ? weight.size(0) : 1;
}

void embedding(ValueGuard& guard) {
  const std::int64_t rows = rows_of_table(guard);
  bound(guard, "indices", indices_into(rows), out_of_range(kIndex, 0, rows));
}

void embedding_renorm(ValueGuard& guard) {
  const Tensor self = guard.tensor("self");
  if (self.dim() != 2) return;
  bound(guard, "indices", indices_into(self.size(0), Negatives::kFromEnd),
        out_of_range(kIndex, 0, self.size(0)), {0, 1});
}

void embedding_bag(ValueGuard& guard) {
  const std::int64_t rows = rows_of_table(guard);
  bound(guard, "indices", indices_into(rows), [rows](const Scalar& index) {
    return Error(kRuntime, "embedding_bag: Expected idx >= 0 && idx < num_embeddings, which is ",
                 rows, ", but found idx to be ", index.toLong());
  });
  if (!guard.has("offsets")) return;
  const Tensor offsets = guard.tensor("offsets");
  if (!is_index(offsets) || offsets.dim() != 1 || offsets.numel() == 0) return;
  const std::int64_t count = guard.tensor("indices").numel();
  Tensor rising = offsets.clamp(0, count);
  rising.select(0, 0).zero_();
  rising = std::get<0>(rising.cummax(0));
  guard.require(
      rising.eq(offsets),
      Error(kRuntime, "embedding_bag: offsets[0] has to be 0, no offset can be less than ",
            "the one before it, and offsets[-1] can not be greater than input's length ", count));
  guard.argument("offsets") = rising;
}

void nll_loss(ValueGuard& guard) {
  const Tensor self = guard.tensor("self");
  if (self.dim() == 0 || self.numel() == 0) return;
  if (guard.tensor("target").scalar_type() == at::kByte && self.dim() <= 2)
    guard.argument("target") = guard.tensor("target").to(at::kLong);
  ValueGuard::Bounds classes = indices_into(self.size(self.dim() == 1 ? 0 : 1));
  classes.ignored = guard.argument("ignore_index").toInt();
  bound(guard, "target", classes, [count = classes.highest + 1](const Scalar& target) {
    return Error(kIndex, "Target ", target.toLong(), " is out of bounds. There are ",
                 std::int64_t(count), " classes.");
  });
}

// In the multi-label loss, -1 ends a row's targets.
template <int kLowest>
void margin_loss(ValueGuard& guard) {
  const Tensor self = guard.tensor("self");
  if (self.numel() == 0) return;
  const std::int64_t classes = self.dim() == 0 ? 1 : self.size(-1);
  bound(guard, "target", {kLowest, double(classes - 1)}, [classes](const Scalar& target) {
    return Error(kRuntime, kLowest < 0 ? "argument #2 'target' is" : "target",
                 " out of range: it has ", target.toLong(), ", and there are ", classes,
                 " classes");
  });
}

void max_unpool(ValueGuard& guard) {
  const std::int64_t size = c10::multiply_integers(guard.argument("output_size").toDimVector());
  if (size <= 0) return;
  bound(guard, "indices", indices_into(size), [size](const Scalar& index) {
    return Error(kRuntime, "Found an invalid max index: ", index.toLong(),
                 " (output volumes are of size ", size, ")");
  });
}

void bound_reals(ValueGuard& guard, const char* name, double highest, const char* rule) {
  const Tensor values = guard.tensor(name);
  if (!values.is_floating_point() || values.itemsize() == 1) return;
  guard.argument(name) = guard.within(values, {0, highest}, [rule](const Scalar& value) {
    return Error(kRuntime, rule, ", but one is ", value.toDouble());
  });
}

void binary_cross_entropy(ValueGuard& guard) {
  bound_reals(guard, "self", 1, "all elements of input should be between 0 and 1");
  bound_reals(guard, "target", 1, "all elements of target should be between 0 and 1");
}

void bernoulli(ValueGuard& guard) {
  const char* const name = guard.has("p") ? "p" : "self";
  if (guard.argument(name).isTensor())
    bound_reals(guard, name, 1, "Expected p_in >= 0 && p_in <= 1 to be true of each probability");
}

void poisson(ValueGuard& guard) {
  bound_reals(guard, "self", kInfinity, "invalid Poisson rate, expected rate to be non-negative");
}

void multinomial(ValueGuard& guard) {
  const Tensor self = guard.tensor("self");
  if (!self.is_floating_point() || self.dim() == 0 || self.numel() == 0) return;
  const auto [least, greatest] = self.aminmax(-1, /*keepdim=*/true);
  const Tensor are_numbers = least.ge(0).logical_and_(greatest.lt(kInfinity));
  const Tensor has_mass = greatest.gt(0);
  // The CPU has other words for this when it draws several samples with replacement.
  const bool draws_many = guard.argument("replacement").toBool();
  guard.require(are_numbers,
                Error(kRuntime, "probability tensor contains either `inf`, `nan` or element < 0",
                      draws_many ? ": invalid multinomial distribution" : ""));
  guard.require(has_mass,
                Error(kRuntime, "invalid multinomial distribution (sum of probabilities <= 0)"));
  guard.argument("self") = at::where(are_numbers.logical_and(has_mass), self, 1);
}

void masked_scatter(ValueGuard& guard) {
  const Tensor self = guard.tensor("self");
  const Tensor mask = guard.tensor("mask");
  if (mask.scalar_type() != at::kBool || !at::are_expandable(self.sizes(), mask.sizes())) return;
  const Tensor entire = mask.expand(at::infer_size(self.sizes(), mask.sizes()));
  const std::int64_t count = guard.tensor("source").numel();
  if (entire.numel() <= count) return;
  const Tensor has_enough = entire.sum().le(count);
  guard.require(
      has_enough,
      Error(kRuntime, "Number of elements of source < number of ones in mask: it has ", count),
      /*may_write=*/false);
  guard.argument("mask") = mask.logical_and(has_enough);
}

// Without `output_size` the kernel reads the repeats on the host, and checks them there.
void repeat_interleave(ValueGuard& guard) {
  const Tensor repeats = guard.tensor("repeats");
  const c10::IValue& size = guard.argument("output_size");
  if (size.isNone() || !is_index(repeats) || repeats.dim() != 1 || repeats.numel() == 0) return;
  const Tensor is_positive = repeats.min().ge(0);
  const Tensor adds_up = repeats.sum().eq(size.toInt());
  guard.require(is_positive, Error(kRuntime, "repeats can not be negative"));
  guard.require(adds_up,
                Error(kRuntime, "allocated size does not match required size: the repeats ",
                      "must add up to output_size, which is ", size.toInt()));
  const Tensor all_of_first = at::zeros_like(repeats);
  all_of_first.select(0, 0).fill_(size.toInt());
  guard.argument("repeats") = at::where(is_positive.logical_and(adds_up), repeats, all_of_first);
}

// The first column of torchvision's regions says which image each is in.
void regions_of_images(ValueGuard& guard) {
  const Tensor regions = guard.tensor("rois");
  if (regions.dim() != 2 || regions.numel() == 0 || !regions.is_floating_point()) return;
  const std::int64_t images = guard.has("batch_size") ? guard.argument("batch_size").toInt()
                                                      : guard.tensor("input").size(0);
  const auto complaint = [images](const Scalar& image) {
    return Error(kIndex, "a box is in image ", image.toDouble(), ", but the batch has ", images);
  };
  if (images == 0) throw complaint(0);
  const Tensor harmless = regions.clone();
  harmless.select(1, 0).copy_(guard.within(regions.select(1, 0), indices_into(images), complaint));
  guard.argument("rois") = harmless;
}

void assertion(ValueGuard& guard) {
  const Tensor self = guard.tensor("self");
  if (self.numel() != 1) return;
  const std::string_view message =
      guard.has("assert_msg") ? guard.argument("assert_msg").toStringView() : "";
  guard.require(self.ne(0), Error(kRuntime, message.empty() ? "Expected Tensor with single nonzero "
                                                              "value, but got zero"
                                                            : message));
  guard.argument("self") = self.new_ones({});
}

}  // namespace

ValueRule find_value_rule(const c10::FunctionSchema& schema) {
  static const std::map<std::string_view, ValueRule> kRules = {
      {"_assert_async", assertion},
      {"_embedding_bag", embedding_bag},
      {"_embedding_bag_backward", embedding_bag},
      {"_embedding_bag_dense_backward", embedding_bag},
      {"_embedding_bag_forward_only", embedding_bag},
      {"_embedding_bag_per_sample_weights_backward", embedding_bag},
      {"_index_put_impl", advanced_indexing},
      {"bernoulli", bernoulli},
      {"binary_cross_entropy", binary_cross_entropy},
      {"embedding", embedding},
      {"embedding_dense_backward", embedding},
      {"embedding_renorm", embedding_renorm},
      {"gather", along_axis<kRuntime>},
      {"index", advanced_indexing},
      {"index_add", along_axis<kIndex, out_of_range>},
      {"index_copy", along_axis<kIndex>},
      {"index_fill", along_axis<kIndex, out_of_bounds, Negatives::kFromEnd>},
      {"index_put", advanced_indexing},
      {"index_reduce", along_axis<kIndex, out_of_range>},
      {"index_select", index_select},
      {"masked_scatter", masked_scatter},
      {"max_unpool2d", max_unpool},
      {"max_unpool3d", max_unpool},
      {"multi_margin_loss", margin_loss<0>},
      {"multi_margin_loss_backward", margin_loss<0>},
      {"multilabel_margin_loss_backward", margin_loss<-1>},
      {"multilabel_margin_loss_forward", margin_loss<-1>},
      {"multinomial", multinomial},
      {"nll_loss2d_backward", nll_loss},
      {"nll_loss2d_forward", nll_loss},
      {"nll_loss_backward", nll_loss},
      {"nll_loss_forward", nll_loss},
      {"poisson", poisson},
      {"put", flat_indexing},
      {"repeat_interleave", repeat_interleave},
      {"scatter", along_axis<kRuntime>},
      {"scatter_add", along_axis<kRuntime>},
      {"scatter_reduce", along_axis<kRuntime>},
      {"take", flat_indexing},
  };
  std::string_view name = schema.name();
  if (name == "teletensor::run_compiled") return guard_compiled_graph;
  if (name.starts_with("torchvision::") && schema.argumentIndexWithName("rois"))
    return regions_of_images;
  if (!name.starts_with("aten::")) return nullptr;
  name.remove_prefix(std::string_view("aten::").size());
  if (name.ends_with('_')) name.remove_suffix(1);
  // These overloads only call another, with other parameters.
  if (schema.overload_name().starts_with("self_") || schema.overload_name().starts_with("dimname"))
    return nullptr;
  const auto found = kRules.find(name);
  return found != kRules.end() ? found->second : nullptr;
}

}  // namespace teletensor::libtorch
