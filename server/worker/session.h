// The schema's `Session`: it checks each batch against the sequence and the credit, has the
// executor run it, and writes its receipt. Lives on the network thread.
#pragma once

#include <functional>

#include "schema/teletensor.capnp.h"
#include "server/worker/executor.h"
#include "server/worker/interpreter.h"

namespace teletensor::server {

class Session final : public wire::Session::Server {
 public:
  struct Host {
    // Replies that the client has not read yet, which count against its credit.
    std::function<std::size_t()> unsent_bytes;
    std::function<void(const std::string& reason)> end;
  };

  Session(Interpreter& interpreter, Executor& executor, Host host)
      : interpreter_(interpreter), executor_(executor), host_(std::move(host)) {}

 protected:
  kj::Promise<void> submit(SubmitContext context) override;
  kj::Promise<void> close(CloseContext context) override;

 private:
  struct Job;

  void admit(Job& job, wire::Batch::Reader batch);
  void run(Job& job);
  kj::Promise<void> refuse(const std::string& why);

  Interpreter& interpreter_;
  Executor& executor_;
  Host host_;
  std::uint64_t last_number_ = 0;
  std::uint64_t queued_bytes_ = 0;
  std::atomic<bool> broken_ = false;
};

}  // namespace teletensor::server
