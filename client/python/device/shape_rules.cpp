#include "client/python/device/shape_rules.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ExpandUtils.h>
#include <ATen/OpMathType.h>

#include <map>

#include "shared/backends/libtorch/rnn_schema.h"

namespace teletensor::device {
namespace {

using at::IntArrayRef;
using at::MemoryFormat;
using at::ScalarType;
using at::Tensor;
using Results = torch::jit::Stack;

class Inputs {
 public:
  Inputs(const Op& op, Arguments arguments, const Device& device)
      : op_(op), arguments_(arguments), device_(device) {}

  const Op& op() const { return op_; }
  const Device& device() const { return device_; }
  bool on_gpu() const { return device_.is_gpu(); }

  // None if the op has no such parameter.
  c10::IValue operator[](std::string_view name) const {
    const std::optional<int> index = op_.handle.schema().argumentIndexWithName(name);
    return index ? arguments_[*index] : c10::IValue();
  }

  Tensor tensor(std::string_view name) const {
    const c10::IValue value = (*this)[name];
    return value.isTensor() ? value.toTensor() : Tensor();
  }

  bool wants(std::string_view mask, std::size_t i) const { return (*this)[mask].toBoolList()[i]; }

 private:
  const Op& op_;
  Arguments arguments_;
  const Device& device_;
};

// The message is never seen: the server is then asked, and its kernel gives the real one.
void require(bool condition) { TORCH_CHECK(condition, "the kernel may refuse these arguments"); }

Tensor shaped(IntArrayRef sizes, ScalarType dtype, MemoryFormat format = MemoryFormat::Contiguous) {
  return at::detail::empty_meta(sizes, dtype, format);
}

Tensor like(const Tensor& tensor, MemoryFormat format = MemoryFormat::Contiguous) {
  return shaped(tensor.sizes(), tensor.scalar_type(), format);
}

Tensor in_its_format(const Tensor& tensor) { return like(tensor, tensor.suggest_memory_format()); }

Tensor if_wanted(bool is_wanted, const Tensor& tensor) { return is_wanted ? tensor : Tensor(); }

ScalarType widened(const Tensor& tensor) { return at::toOpMathType(tensor.scalar_type()); }

// Normalization

// The dtype of a norm's parameters, each of which has one value for a channel. It may be wider than
// a half-precision input's.
ScalarType dtype_of_parameters(const Inputs& in, const Tensor& input) {
  require(input.is_floating_point() && input.dim() >= 2);
  std::optional<ScalarType> dtype;
  for (const char* const name : {"weight", "bias", "running_mean", "running_var"}) {
    const Tensor parameter = in.tensor(name);
    if (!parameter.defined()) continue;
    require(parameter.dim() == 1 && parameter.numel() == input.size(1));
    require(parameter.scalar_type() == dtype.value_or(parameter.scalar_type()));
    dtype = parameter.scalar_type();
  }
  require(!dtype || dtype == input.scalar_type() || dtype == widened(input));
  return dtype.value_or(input.scalar_type());
}

// CUDA's kernels keep their statistics wide, and the CPU's as wide as the parameters.
Tensor statistics(const Inputs& in, const Tensor& input, IntArrayRef sizes) {
  const ScalarType parameters = dtype_of_parameters(in, input);
  return shaped(sizes, in.on_gpu() ? widened(input) : parameters);
}

Results batch_norm(const Inputs& in) {
  const Tensor input = in.tensor("input");
  const bool training = in["training"].toBool();
  const bool has_running = in.tensor("running_mean").defined();
  require(has_running == in.tensor("running_var").defined() && (training || has_running));
  require(!training || input.numel() > 0);
  // PyTorch's own CUDA kernel saves them even in evaluation, and a server may run just that.
  const bool saves = training || (in.on_gpu() && (in.device().protocol() < 2 || in.op().has_out));
  const Tensor saved = statistics(in, input, {saves ? input.size(1) : 0});
  return {in_its_format(input), saved, saved};
}

Results batch_norm_backward(const Inputs& in) {
  const Tensor input = in.tensor("input");
  require(in.tensor("grad_out").sizes() == input.sizes());
  const Tensor sums = shaped({input.size(1)}, dtype_of_parameters(in, input));
  require(in.tensor("weight").defined() || !in.on_gpu() ||
          (!in.wants("output_mask", 1) && !in.wants("output_mask", 2)));
  return {if_wanted(in.wants("output_mask", 0), in_its_format(input)),
          if_wanted(in.wants("output_mask", 1), sums), if_wanted(in.wants("output_mask", 2), sums)};
}

Results batch_norm_update_stats(const Inputs& in) {
  const Tensor input = in.tensor("input");
  require(input.numel() > 0);
  const Tensor saved = statistics(in, input, {input.size(1)});
  return {saved, saved};
}

Results batch_norm_stats(const Inputs& in) {
  const Tensor input = in.tensor("input");
  require(input.is_floating_point());
  const Tensor saved = shaped({input.size(1)}, widened(input));
  return {saved, saved};
}

Results batch_norm_gather_stats(const Inputs& in) {
  const Tensor means = in.tensor("mean");
  require(means.dim() == 2 && means.sizes() == in.tensor("invstd").sizes());
  const Tensor saved = shaped({means.size(1)}, widened(means));
  return {saved, saved};
}

// Both ways.
Results batch_norm_elemt(const Inputs& in) {
  const Tensor input = in.tensor("input");
  dtype_of_parameters(in, input);
  require(in.tensor("mean").numel() == input.size(1));
  return {in_its_format(input)};
}

Results batch_norm_backward_reduce(const Inputs& in) {
  const Tensor input = in.tensor("input");
  const Tensor mean = in.tensor("mean");
  const Tensor weight = in.tensor("weight");
  require(in.tensor("grad_out").sizes() == input.sizes() && mean.numel() == input.size(1));
  const Tensor sums = if_wanted(in["input_g"].toBool(), like(mean));
  const Tensor grad = like(weight.defined() ? weight : mean);
  return {sums, sums, if_wanted(in["weight_g"].toBool(), grad),
          if_wanted(in["bias_g"].toBool(), grad)};
}

// CUDA's kernels take and give only contiguous tensors.
Tensor like_group_norm_input(const Inputs& in) {
  const Tensor input = in.tensor("input");
  const std::int64_t groups = in["group"].toInt();
  const std::int64_t channels = in["C"].toInt();
  require(groups > 0 && channels % groups == 0 &&
          input.numel() == in["N"].toInt() * channels * in["HxW"].toInt());
  return in.on_gpu() ? like(input) : in_its_format(input);
}

Results group_norm(const Inputs& in) {
  const Tensor input = in.tensor("input");
  const ScalarType dtype = dtype_of_parameters(in, input);
  require(!in.on_gpu() || dtype == input.scalar_type());
  const Tensor saved = shaped({in["N"].toInt(), in["group"].toInt()}, dtype);
  return {like_group_norm_input(in), saved, saved};
}

Results group_norm_backward(const Inputs& in) {
  const Tensor input = in.tensor("input");
  require(in.tensor("grad_out").sizes() == input.sizes());
  const Tensor sums = shaped({in["C"].toInt()}, dtype_of_parameters(in, input));
  return {if_wanted(in.wants("output_mask", 0), like_group_norm_input(in)),
          if_wanted(in.wants("output_mask", 1), sums), if_wanted(in.wants("output_mask", 2), sums)};
}

// The sizes of the input, with 1 for each axis that is normalized.
at::DimVector rows_of_rms_norm(const Inputs& in) {
  const Tensor input = in.tensor("input");
  const Tensor weight = in.tensor("weight");
  const at::DimVector shape = in["normalized_shape"].toDimVector();
  require(input.is_floating_point() && !shape.empty() && std::ssize(shape) <= input.dim());
  require(input.sizes().slice(input.dim() - shape.size()) == IntArrayRef(shape));
  require(!weight.defined() || weight.sizes() == IntArrayRef(shape));
  at::DimVector rows(input.sizes());
  std::fill(rows.end() - std::ssize(shape), rows.end(), 1);
  return rows;
}

Results rms_norm(const Inputs& in) {
  const Tensor input = in.tensor("input");
  return {like(input), shaped(rows_of_rms_norm(in), widened(input))};
}

Results rms_norm_backward(const Inputs& in) {
  rows_of_rms_norm(in);
  const Tensor weight = in.tensor("weight");
  return {if_wanted(in.wants("output_mask", 0), like(in.tensor("input"))),
          in.wants("output_mask", 1) && weight.defined() ? like(weight) : Tensor()};
}

// Recurrent networks

// Checks a cell that has that many gates, and returns its state.
Tensor state_of_cell(const Inputs& in, const char* name, std::int64_t gates) {
  Tensor state = in.tensor(name);
  require(state.dim() == 2 && state.is_floating_point());
  const std::array sizes = {state.size(0), gates * state.size(1)};
  for (const char* const each : {"input_gates", "hidden_gates"})
    require(in.tensor(each).sizes() == IntArrayRef(sizes));
  for (const char* const each : {"input_bias", "hidden_bias"})
    require(!in.tensor(each).defined() || in.tensor(each).numel() == sizes[1]);
  return state;
}

Results lstm_cell(const Inputs& in) {
  const Tensor cell = like(state_of_cell(in, "cx", 4));
  return {cell, cell, shaped(in.tensor("input_gates").sizes(), cell.scalar_type())};
}

Results lstm_cell_backward(const Inputs& in) {
  if (!in.tensor("grad_hy").defined() && !in.tensor("grad_cy").defined())
    return {Tensor(), Tensor(), Tensor()};
  const Tensor gates = like(in.tensor("workspace"));
  return {gates, like(in.tensor("cx")),
          if_wanted(in["has_bias"].toBool(), shaped({gates.size(1)}, gates.scalar_type()))};
}

Results gru_cell(const Inputs& in) {
  const Tensor hidden = like(state_of_cell(in, "hx", 3));
  return {hidden, shaped({hidden.size(0), 5 * hidden.size(1)}, hidden.scalar_type())};
}

Results gru_cell_backward(const Inputs& in) {
  const Tensor grad = like(in.tensor("grad_hy"));
  const Tensor gates = shaped({grad.size(0), 3 * grad.size(1)}, grad.scalar_type());
  const Tensor bias =
      if_wanted(in["has_bias"].toBool(), shaped({gates.size(1)}, grad.scalar_type()));
  return {gates, gates, grad, bias, bias};
}

void check_rnn_weights(const Inputs& in, at::TensorList weights, std::int64_t input_width,
                       std::int64_t cell_width, std::int64_t output_width) {
  using enum libtorch::RnnCell;
  const auto cell = libtorch::RnnCell(in["cell"].toInt());
  const std::int64_t gates = cell_width * (cell == kLstm ? 4 : cell == kGru ? 3 : 1);
  const std::int64_t directions = in["bidirectional"].toBool() ? 2 : 1;
  const auto take = [&](IntArrayRef sizes) {
    require(!weights.empty() && weights.front().sizes() == sizes);
    weights = weights.slice(1);
  };
  for (std::int64_t i = 0; i < in["layers"].toInt() * directions; ++i) {
    take({gates, i < directions ? input_width : directions * output_width});
    take({gates, output_width});
    for (int bias = 0; bias < 2 && in["has_biases"].toBool(); ++bias) take({gates});
    if (output_width != cell_width) take({output_width, cell_width});
  }
  require(weights.empty());
}

Results rnn(const Inputs& in) {
  const std::vector<Tensor> tensors = in["tensors"].toTensorVector();
  const std::size_t states =
      libtorch::RnnOptions{libtorch::RnnCell(in["cell"].toInt())}.state_count();
  const Tensor& input = tensors.at(0);
  const Tensor batch_sizes = in.tensor("batch_sizes");
  require(input.dim() == (batch_sizes.defined() ? 2 : 3) && input.size(0) > 0);
  for (const Tensor& tensor : tensors) require(tensor.scalar_type() == input.scalar_type());
  const std::int64_t directions = in["bidirectional"].toBool() ? 2 : 1;
  const Tensor& hidden = tensors.at(1);
  at::DimVector sizes(input.sizes());
  sizes.back() = directions * hidden.size(2);
  c10::List<Tensor> outputs({shaped(sizes, input.scalar_type())});
  for (const Tensor& state : at::TensorList(tensors).slice(1, states)) {
    require(state.dim() == 3 && state.size(0) == in["layers"].toInt() * directions &&
            state.size(1) == (batch_sizes.defined() ? hidden.size(1) : input.size(1)));
    outputs.push_back(like(state));
  }
  check_rnn_weights(in, at::TensorList(tensors).slice(1 + states), input.size(-1),
                    tensors[states].size(2), hidden.size(2));
  const at::DimVector wanted = in["wants_grad"].toDimVector();
  return {outputs, if_wanted(std::ranges::count(wanted, 1) > 0, shaped({}, at::kLong))};
}

Results rnn_backward(const Inputs& in) {
  const std::vector<Tensor> tensors = in["tensors"].toTensorVector();
  const at::DimVector wanted = in["wants_grad"].toDimVector();
  c10::List<Tensor> grads;
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    if (wanted.at(i) != 0) grads.push_back(like(tensors[i]));
  }
  return {grads};
}

// Products

Results product(const Inputs& in) {
  const bool adds = !in["beta"].isNone();
  const bool batched = in.op().name.find("bmm") != std::string::npos;
  const Tensor left = in.tensor(!adds ? "self" : batched ? "batch1" : "mat1");
  const Tensor right = in.tensor(adds && batched ? "batch2" : "mat2");
  const ScalarType dtype = in["out_dtype"].toScalarType();
  require(left.dim() == (batched ? 3 : 2) && right.dim() == left.dim() &&
          left.size(-1) == right.size(-2) && (!batched || left.size(0) == right.size(0)));
  require(left.scalar_type() == right.scalar_type() &&
          (dtype == left.scalar_type() || dtype == widened(left)));
  at::DimVector sizes(left.sizes());
  sizes.back() = right.size(-1);
  require(!adds || at::is_expandable_to(in.tensor("self").sizes(), sizes));
  return {shaped(sizes, dtype)};
}

// A matrix is cut into groups at the offsets, and a batch of matrices has one for each group.
Results grouped_product(const Inputs& in) {
  const Tensor left = in.tensor("self");
  const Tensor right = in.tensor("mat2");
  const Tensor offsets = in.tensor("offs");
  const auto is_matrices = [](const Tensor& each) { return each.dim() == 2 || each.dim() == 3; };
  require(is_matrices(left) && is_matrices(right) && left.size(-1) == right.size(-2));
  require(offsets.defined() == (left.dim() == 2 || right.dim() == 2));
  const std::int64_t groups = (offsets.defined() ? offsets : left).size(0);
  for (const Tensor& each : {left, right}) require(each.dim() == 2 || each.size(0) == groups);
  at::DimVector sizes = {left.size(-2), right.size(-1)};
  if (left.dim() == right.dim()) sizes.insert(sizes.begin(), groups);
  const bool is_scaled = !in["scale_a"].isNone();
  const ScalarType usual = is_scaled ? at::kBFloat16 : left.scalar_type();
  return {shaped(sizes, in["out_dtype"].isNone() ? usual : in["out_dtype"].toScalarType())};
}

// The weight's first axis counts tiles of eight rows.
Results int4_product(const Inputs& in) {
  const Tensor input = in.tensor("self");
  const Tensor weight = in.tensor("mat2");
  require(in.on_gpu() && input.dim() == 2 && weight.dim() == 4);
  return {shaped({input.size(0), 8 * weight.size(0)}, input.scalar_type())};
}

// The rest

Results embedding_bag(const Inputs& in) {
  constexpr std::int64_t kSum = 0;
  constexpr std::int64_t kMax = 2;
  const Tensor weight = in.tensor("weight");
  const Tensor indices = in.tensor("indices");
  const Tensor offsets = in.tensor("offsets");
  const Tensor scales = in.tensor("per_sample_weights");
  const std::int64_t mode = in["mode"].toInt();
  const ScalarType index = at::promoteTypes(indices.scalar_type(), offsets.scalar_type());
  require(weight.dim() == 2 && weight.is_floating_point() && indices.dim() == 1 &&
          offsets.dim() == 1 && (index == at::kLong || index == at::kInt));
  require(!scales.defined() || (mode == kSum && scales.sizes() == indices.sizes() &&
                                scales.scalar_type() == weight.scalar_type()));
  const std::int64_t bags = offsets.size(0) - (in["include_last_offset"].toBool() ? 1 : 0);
  const Tensor output = shaped({bags, weight.size(1)}, weight.scalar_type());
  const auto counts = [index](std::int64_t size) { return shaped({size}, index); };
  const Tensor maxima = mode == kMax ? shaped(output.sizes(), index) : Tensor();
  if (in.on_gpu()) {
    return {output, counts(indices.size(0)), counts(offsets.size(0)),
            maxima.defined() ? maxima : counts(0)};
  }
  // The CPU's fast sum needs no map from indices to bags, and counts bags only for a backward pass.
  const bool is_fast = mode == kSum && weight.scalar_type() != at::kDouble &&
                       weight.stride(1) == 1 && in["padding_idx"].toInt() < 0 &&
                       (!scales.defined() || scales.stride(0) == 1);
  const bool counts_bags = mode != kSum || in.op().name == "aten::_embedding_bag";
  const Tensor sizes = counts(counts_bags ? bags : offsets.size(0));
  return {output, counts(is_fast ? 0 : indices.size(0)), sizes, maxima.defined() ? maxima : sizes};
}

// Only the CPU saves a buffer for its backward pass.
Results log_sigmoid(const Inputs& in) {
  const Tensor self = in.tensor("self");
  require(self.is_floating_point());
  if (!in.on_gpu()) return {like(self), like(self)};
  const Tensor output = at::detail::empty_strided_meta(
      self.sizes(), at::infer_dense_strides(self.sizes(), self.strides()), self.scalar_type());
  return {output, shaped({0}, self.scalar_type())};
}

Results ctc_loss(const Inputs& in) {
  const Tensor scores = in.tensor("log_probs");
  const at::DimVector lengths = in["target_lengths"].toDimVector();
  require(scores.dim() == 3 && scores.numel() > 0 && std::ssize(lengths) == scores.size(1));
  const std::int64_t longest = *std::ranges::max_element(lengths);
  return {shaped({scores.size(1)}, scores.scalar_type()),
          shaped({scores.size(1), scores.size(0), (2 * longest) + 1}, scores.scalar_type())};
}

Results ctc_loss_backward(const Inputs& in) { return {like(in.tensor("log_probs"))}; }

Results gradient_of_self(const Inputs& in) {
  const Tensor self = in.tensor("self");
  require(self.is_floating_point() && in.tensor("grad_output").scalar_type() == self.scalar_type());
  return {like(self)};
}

// LAPACK leaves the reflectors by columns.
Results geqrf(const Inputs& in) {
  const Tensor self = in.tensor("self");
  require(self.dim() >= 2 && (self.is_floating_point() || self.is_complex()));
  at::DimVector sizes(self.sizes());
  const std::int64_t rows = std::exchange(sizes.end()[-2], self.size(-1));
  sizes.back() = rows;
  const Tensor reflectors = shaped(sizes, self.scalar_type()).mT();
  sizes.pop_back();
  sizes.back() = std::min(sizes.back(), rows);
  return {reflectors, shaped(sizes, self.scalar_type())};
}

// Its results are the counts, the bins' edges along each axis, or for one axis both.
Results histogram(const Inputs& in) {
  const Tensor self = in.tensor("self");
  const Tensor weight = in.tensor("weight");
  const c10::IValue bins = in["bins"];
  const bool is_flat = !bins.isList();
  at::DimVector counts;
  c10::List<Tensor> edges;
  for (const c10::IValue& axis : is_flat ? c10::ArrayRef(bins) : bins.toListRef()) {
    const Tensor given = axis.isTensor() ? axis.toTensor() : Tensor();
    require(!given.defined() || (given.dim() == 1 && given.scalar_type() == self.scalar_type()));
    counts.push_back(given.defined() ? given.numel() - 1 : axis.toInt());
    require(counts.back() > 0);
    edges.push_back(shaped({counts.back() + 1}, self.scalar_type()));
  }
  require(self.is_floating_point() &&
          (is_flat || (self.dim() >= 2 && self.size(-1) == std::ssize(counts))));
  require(!weight.defined() || (weight.scalar_type() == self.scalar_type() &&
                                weight.numel() * (is_flat ? 1 : self.size(-1)) == self.numel()));
  if (in.op().name == "aten::_histogramdd_bin_edges") return {edges};
  const Tensor totals = shaped(counts, self.scalar_type());
  return is_flat ? Results{totals, edges.get(0)} : Results{totals};
}

using Rule = Results (*)(const Inputs&);

// A name without an overload stands for all of them.
const std::map<std::string_view, Rule>& rules() {
  static const std::map<std::string_view, Rule> kRules = {
      {"aten::_ctc_loss", ctc_loss},
      {"aten::_ctc_loss_backward", ctc_loss_backward},
      {"aten::_embedding_bag", embedding_bag},
      {"aten::_embedding_bag_forward_only", embedding_bag},
      {"aten::_fused_rms_norm", rms_norm},
      {"aten::_fused_rms_norm_backward", rms_norm_backward},
      {"aten::_grouped_mm", grouped_product},
      {"aten::_histogramdd_bin_edges", histogram},
      {"aten::_histogramdd_from_bin_cts", histogram},
      {"aten::_histogramdd_from_bin_tensors", histogram},
      {"aten::_native_batch_norm_legit", batch_norm},
      {"aten::_scaled_grouped_mm", grouped_product},
      {"aten::_scaled_grouped_mm_v2", grouped_product},
      {"aten::_thnn_fused_gru_cell", gru_cell},
      {"aten::_thnn_fused_gru_cell_backward", gru_cell_backward},
      {"aten::_thnn_fused_lstm_cell", lstm_cell},
      {"aten::_thnn_fused_lstm_cell_backward_impl", lstm_cell_backward},
      {"aten::_weight_int4pack_mm", int4_product},
      {"aten::addmm.dtype", product},
      {"aten::addmm.dtype_out", product},
      {"aten::baddbmm.dtype", product},
      {"aten::baddbmm.dtype_out", product},
      {"aten::batch_norm_backward_elemt", batch_norm_elemt},
      {"aten::batch_norm_backward_reduce", batch_norm_backward_reduce},
      {"aten::batch_norm_elemt", batch_norm_elemt},
      {"aten::batch_norm_gather_stats", batch_norm_gather_stats},
      {"aten::batch_norm_gather_stats_with_counts", batch_norm_gather_stats},
      {"aten::batch_norm_stats", batch_norm_stats},
      {"aten::batch_norm_update_stats", batch_norm_update_stats},
      {"aten::bmm.dtype", product},
      {"aten::bmm.dtype_out", product},
      {"aten::fractional_max_pool3d_backward", gradient_of_self},
      {"aten::geqrf", geqrf},
      {"aten::histogram", histogram},
      {"aten::log_sigmoid_forward", log_sigmoid},
      {"aten::mm.dtype", product},
      {"aten::mm.dtype_out", product},
      {"aten::multi_margin_loss_backward", gradient_of_self},
      {"aten::multilabel_margin_loss_backward", gradient_of_self},
      {"aten::native_batch_norm", batch_norm},
      {"aten::native_batch_norm_backward", batch_norm_backward},
      {"aten::native_group_norm", group_norm},
      {"aten::native_group_norm_backward", group_norm_backward},
      {"teletensor::rnn", rnn},
      {"teletensor::rnn_backward", rnn_backward},
  };
  return kRules;
}

}  // namespace

std::optional<Results> apply_shape_rule(const Op& op, Arguments arguments, const Device& device) {
  auto found = rules().find(op.name);
  if (found == rules().end()) found = rules().find(op.handle.schema().name());
  if (found == rules().end()) return std::nullopt;
  return found->second(Inputs(op, arguments, device));
}

}  // namespace teletensor::device
