#include "client/python/device/collective_call.h"

#include <ATen/ops/empty.h>

#include "client/python/device/copy.h"
#include "client/python/device/storages.h"
#include "shared/backends/libtorch/types.h"

namespace teletensor::device {
namespace {

using at::Tensor;
using collective::Reduction;

Reduction reduction_of(const c10d::ReduceOp& op) {
  constexpr std::array kByOp = {Reduction::kSum, Reduction::kMean, Reduction::kProduct,
                                Reduction::kMin, Reduction::kMax,  Reduction::kAnd,
                                Reduction::kOr,  Reduction::kXor};
  if (op.op_ < kByOp.size()) return kByOp[op.op_];
  if (op.op_ == c10d::ReduceOp::PREMUL_SUM && op.supplement_) return Reduction::kSum;
  throw Error(ErrorKind::kValue, "it has no reduction, or PREMUL_SUM has no factor");
}

}  // namespace

void CollectiveCall::reduce_with(const c10d::ReduceOp& op) {
  request.declaration.reduction = reduction_of(op);
  if (op.op_ == c10d::ReduceOp::PREMUL_SUM)
    factor_ = static_cast<const c10d::NCCLPreMulSumSupplement*>(op.supplement_.get());
}

void CollectiveCall::with_rank(std::int64_t rank) {
  if (rank < 0 || rank >= group_.size())
    throw Error(ErrorKind::kValue, "there is no rank ", rank, " in a group of ", group_.size());
  request.declaration.root = rank;
}

void CollectiveCall::input(const Tensor& tensor, const Shape& lengths) {
  add_input(plain(tensor), lengths);
}

void CollectiveCall::output(const Tensor& tensor, const Shape& lengths) {
  check(tensor);
  add_output(tensor, is_plain(tensor) ? tensor : stand_in_for(tensor), lengths);
}

void CollectiveCall::in_place(const Tensor& tensor) {
  const Tensor both = plain(tensor);
  add_input(both, {});
  add_output(tensor, both, {});
}

void CollectiveCall::inputs(const std::vector<Tensor>& tensors) {
  require_one_per_rank(tensors);
  for (const Tensor& tensor : tensors) input(tensor);
}

void CollectiveCall::outputs(const std::vector<Tensor>& tensors) {
  require_one_per_rank(tensors);
  for (const Tensor& tensor : tensors) output(tensor);
}

Shape CollectiveCall::split(const Tensor& tensor, Shape rows) const {
  const std::int64_t total = rows.empty() || tensor.dim() == 0 ? tensor.numel() : tensor.size(0);
  rows = group_.split_rows(tensor.sizes(), total, std::move(rows));
  for (std::int64_t& count : rows) count *= total == 0 ? 0 : tensor.numel() / total;
  return rows;
}

DType CollectiveCall::wire_dtype(const Tensor& tensor) const {
  return client::dtype_for_reducing(request.declaration.reduction,
                                    libtorch::from_aten(tensor.scalar_type()));
}

bool CollectiveCall::is_plain(const Tensor& tensor) const {
  return tensor.is_contiguous() && !tensor.is_conj() && !tensor.is_neg() &&
         wire_dtype(tensor) == libtorch::from_aten(tensor.scalar_type());
}

Tensor CollectiveCall::stand_in_for(const Tensor& tensor) const {
  return at::empty(tensor.sizes(), tensor.options().dtype(libtorch::to_aten(wire_dtype(tensor))));
}

void CollectiveCall::require_one_per_rank(const std::vector<Tensor>& tensors) const {
  if (std::ssize(tensors) == group_.size()) return;
  throw Error(ErrorKind::kValue, "it needs a tensor for each of the ", group_.size(),
              " ranks, not ", tensors.size());
}

void CollectiveCall::check(const Tensor& tensor) {
  if (!tensor.is_privateuseone() || tensor.layout() != at::kStrided ||
      remote_storage(tensor.storage()).device->connection.get() != &connection_) {
    throw Error(ErrorKind::kValue, "the tensor on ", tensor.device(),
                " is not a dense one of this rank's session with ", connection_.link().endpoint,
                "; move it, or call torch.remote.set_device before making the group");
  }
  const DType dtype = wire_dtype(tensor);
  if (!kept_.empty() && dtype != request.declaration.dtype) {
    throw Error(ErrorKind::kType, "its tensors must have one dtype, not ",
                request.declaration.dtype, " and ", dtype);
  }
  request.declaration.dtype = dtype;
}

Tensor CollectiveCall::plain(const Tensor& tensor) {
  check(tensor);
  if (factor_ == nullptr) return is_plain(tensor) ? tensor : stand_in_for(tensor).copy_(tensor);
  if (!tensor.is_floating_point())
    throw Error(ErrorKind::kType, "PREMUL_SUM needs floats, not ", request.declaration.dtype);
  Tensor scaled = stand_in_for(tensor).copy_(tensor);
  const Tensor& factor = factor_->tensor_factor;
  return factor.defined() ? scaled.mul_(factor.reshape({})) : scaled.mul_(factor_->double_factor);
}

void CollectiveCall::add_input(const Tensor& read, const Shape& lengths) {
  kept_.push_back(read);
  request.add_inputs(place_of(read, Access::kRead),
                     lengths.empty() ? Shape{read.numel()} : lengths);
}

void CollectiveCall::add_output(const Tensor& tensor, const Tensor& written, const Shape& lengths) {
  if (!written.is_same(tensor)) work_.staged.push_back({tensor, written});
  work_.results.push_back(tensor);
  kept_.push_back(written);
  request.add_outputs(place_of(written, Access::kOverwrite),
                      lengths.empty() ? Shape{written.numel()} : lengths);
}

}  // namespace teletensor::device
