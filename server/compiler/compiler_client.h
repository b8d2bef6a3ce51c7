// This is a worker's end of its compiler, which the supervisor starts at the first job. See
// compiler.h.
#pragma once

#include "server/compiler/message_stream.h"
#include "server/ipc/channel.h"
#include "shared/backends/graph_compiler.h"

namespace teletensor::server {

class CompilerClient final : public GraphCompiler {
 public:
  // A library is in the worker's own folder while it is being loaded. That is opened here, since
  // a worker with a uid of its own can't reach it by name. `time` is the limit for one graph.
  CompilerClient(Channel& supervisor, const std::filesystem::path& own_folder,
                 std::chrono::seconds time);

  void start(Job job) override;
  bool finish(std::chrono::milliseconds limit, const Load& load) override;

 private:
  std::optional<Message> receive(std::chrono::milliseconds limit);
  void load_product(const Message& product, const Load& load);

  Channel& supervisor_;
  Descriptor folder_;
  std::chrono::seconds time_;
  std::optional<MessageStream> compiler_;
  // Set while a job is under way.
  std::optional<std::chrono::steady_clock::time_point> deadline_;
  std::uint64_t libraries_ = 0;
};

}  // namespace teletensor::server
