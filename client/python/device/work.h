// What a process group's calls return. As with NCCL, `wait` orders the stream and doesn't block:
// the server holds back whatever uses a call's tensors until the call has ended.
#pragma once

#include <torch/csrc/distributed/c10d/Work.hpp>

#include "client/connection/peer.h"

namespace teletensor::device {

class Work final : public c10d::Work {
 public:
  Work(std::shared_ptr<client::Connection> connection, int rank, c10d::OpType type)
      : c10d::Work(rank, type), connection_(std::move(connection)) {}

  // With a timeout it does block, and raises the call's failure.
  bool wait(std::chrono::milliseconds timeout) override;
  void synchronize() override { copy_back(); }
  bool isCompleted() override;
  bool isSuccess() const override { return !exception(); }
  std::exception_ptr exception() const override;
  int sourceRank() const override { return source_rank; }
  std::vector<at::Tensor> result() override { return results; }
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override;

  // For the process group to fill in.
  std::vector<std::shared_ptr<client::Report>> reports;
  std::vector<at::Tensor> results;
  // Each output that is not contiguous, with the tensor that the call writes in its place.
  std::vector<std::pair<at::Tensor, at::Tensor>> staged;
  int source_rank = -1;
  // For a barrier, which has no tensor through which to hold anything back.
  bool blocks = false;
  std::chrono::milliseconds limit = kNoTimeout;

 private:
  void copy_back();

  std::shared_ptr<client::Connection> connection_;
};

}  // namespace teletensor::device
