// A CollectiveCall turns the tensors of one `torch.distributed` call into a GroupCall. Lengths are
// in elements, as with NCCL and Gloo, so the ranks' shapes need not agree. A tensor that the server
// can't use as it lies gets a dense stand-in, which the Work copies back. Wrong arguments are
// thrown as Error.
#pragma once

#include <torch/csrc/distributed/c10d/Types.hpp>

#include "client/python/device/work.h"

namespace teletensor::device {

class CollectiveCall {
 public:
  CollectiveCall(const client::Connection& connection, const client::Group& group, Work& work)
      : connection_(connection), group_(group), work_(work) {}

  void reduce_with(const c10d::ReduceOp& op);
  void with_rank(std::int64_t rank);

  // The tensor is in parts of those lengths, or else whole.
  void input(const at::Tensor& tensor, const Shape& lengths = {});
  void output(const at::Tensor& tensor, const Shape& lengths = {});
  void in_place(const at::Tensor& tensor);
  // These take one tensor for each rank.
  void inputs(const std::vector<at::Tensor>& tensors);
  void outputs(const std::vector<at::Tensor>& tensors);

  // The lengths of that many rows for each rank, or of equal parts if there are none.
  Shape split(const at::Tensor& tensor, Shape rows = {}) const;

  client::GroupCall request{.in_stream = true};

 private:
  DType wire_dtype(const at::Tensor& tensor) const;
  bool is_plain(const at::Tensor& tensor) const;
  at::Tensor stand_in_for(const at::Tensor& tensor) const;
  void require_one_per_rank(const std::vector<at::Tensor>& tensors) const;
  void check(const at::Tensor& tensor);
  at::Tensor plain(const at::Tensor& tensor);
  void add_input(const at::Tensor& read, const Shape& lengths);
  void add_output(const at::Tensor& tensor, const at::Tensor& written, const Shape& lengths);

  const client::Connection& connection_;
  const client::Group& group_;
  Work& work_;
  const c10d::NCCLPreMulSumSupplement* factor_ = nullptr;
  std::vector<at::Tensor> kept_;  // Until the request is in the stream, ahead of their release.
};

}  // namespace teletensor::device
