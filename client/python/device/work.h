// A Work is what a process group's calls return. As with NCCL, `wait` orders the stream and doesn't
// block: the server holds back whatever uses a call's tensors until the call has ended.
#pragma once

#include <torch/csrc/distributed/c10d/Work.hpp>

#include "client/connection/connection.h"
#include "client/group/group.h"

namespace teletensor::device {

// An output that a call can't write directly, with the tensor that it writes in its place.
struct Staged {
  at::Tensor output;
  at::Tensor written;
};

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
  std::vector<std::shared_ptr<client::OngoingCall>> calls;
  std::vector<at::Tensor> results;
  std::vector<Staged> staged;
  std::vector<c10::intrusive_ptr<Work>> parts;  // Of calls that were coalesced.
  int source_rank = -1;
  // For a barrier, which has no tensor through which to hold anything back.
  bool blocks = false;
  std::chrono::milliseconds limit = kNoTimeout;

  // Queues the copies of the staged outputs, which the server holds back until the call has ended.
  void copy_back();
  bool has_ended() const;
  client::Connection& connection() const { return *connection_; }

 private:
  std::shared_ptr<client::Connection> connection_;
};

// For a call that has staged outputs, and that the program may never `wait` for.
void keep_until_delivered(c10::intrusive_ptr<Work> work);
// A program that synchronizes expects the results of such calls, as it would with NCCL. A barrier
// says nothing of the receives, whose senders may be yet to send.
void deliver_staged_results(const client::Connection& connection, bool with_receives);

}  // namespace teletensor::device
