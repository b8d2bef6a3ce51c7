#include "server/compiler/compiler_client.h"

#include <fcntl.h>

#include <fstream>

#include "schema/local.capnp.h"
#include "server/compiler/compiler.h"
#include "shared/base/error.h"

namespace teletensor::server {
namespace {

namespace fs = std::filesystem;

// Beyond the compiler's own limits, for one that has stopped.
constexpr std::chrono::seconds kGraceTime(30);

class PassingFile {
 public:
  explicit PassingFile(fs::path path) : path_(std::move(path)) {}
  PassingFile(const PassingFile&) = delete;
  PassingFile& operator=(const PassingFile&) = delete;
  ~PassingFile() { unlink(path_.c_str()); }

  void write(const std::string& bytes) const {
    if (std::ofstream(path_, std::ios::binary) << bytes << std::flush) return;
    throw Error(ErrorKind::kFile, "it can't write in its state folder: ", describe_errno(errno));
  }

 private:
  fs::path path_;
};

}  // namespace

CompilerClient::CompilerClient(Channel& supervisor, const fs::path& own_folder,
                               std::chrono::seconds time)
    : supervisor_(supervisor),
      folder_(open(own_folder.c_str(), O_PATH | O_DIRECTORY | O_CLOEXEC)),
      time_(time) {}

void CompilerClient::start(Job job) {
  if (deadline_ || !compiler_ || compiler_->is_closed()) {
    auto [ours, theirs] = make_stream_sockets();
    compiler_.emplace(std::move(ours));
    supervisor_.send<wire::FromWorker>(
        [](wire::FromWorker::Builder message) { message.setStartCompiler(); }, theirs.get());
  }
  compiler_->post({concat(job.device_index), std::move(job.target), std::move(job.graph)});
  // It may first wait for its turn, for as long again.
  deadline_ = std::chrono::steady_clock::now() + (2 * time_) + kGraceTime;
}

bool CompilerClient::finish(std::chrono::milliseconds limit, const Load& load) {
  const std::optional<Message> product = receive(limit);
  if (!product) return false;
  deadline_.reset();
  if (product->size() != kProductParts) throw Error(ErrorKind::kRuntime, product->at(0));
  load_product(*product, load);
  return true;
}

std::optional<Message> CompilerClient::receive(std::chrono::milliseconds limit) {
  try {
    if (!compiler_ || !deadline_ || std::chrono::steady_clock::now() > *deadline_)
      throw Error(ErrorKind::kRuntime, "its compiler gives no answer");
    return compiler_->exchange(limit);
  } catch (const MessageStream::Closed&) {
    throw Error(ErrorKind::kRuntime, "its compiler has stopped");
  }
}

// PyTorch looks beside a library for the list of the ops that it calls by name. No name is used
// twice, or the loader would take the new library for the old one.
void CompilerClient::load_product(const Message& product, const Load& load) {
  const std::string stem = concat("/proc/self/fd/", folder_.get(), "/graph-", ++libraries_);
  const PassingFile library(stem + ".so");
  const PassingFile ops(stem + ".json");
  library.write(product[kLibraryPart]);
  if (!product[kOpsPart].empty()) ops.write(product[kOpsPart]);
  load(product[kInterfacePart], stem + ".so");
}

}  // namespace teletensor::server
