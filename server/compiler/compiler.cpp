#include "server/compiler/compiler.h"

#include <sys/prctl.h>

#include <csignal>
#include <fstream>
#include <thread>

#include "server/compiler/helper_files.h"
#include "server/ipc/ledger.h"
#include "server/worker/worker.h"
#include "shared/net/crypto.h"

namespace teletensor::server {
namespace {

// A wheel fits several, and its command says which one is installed.
std::string torch_version() {
  const char* const installed = std::getenv("TELETENSOR_TORCH_VERSION");
  return std::string(installed != nullptr ? installed : built_for_torch());
}

using Clock = std::chrono::steady_clock;

// A helper takes seconds to start, and a program's graphs come in quick succession.
constexpr std::chrono::seconds kIdleTime(60);

volatile std::sig_atomic_t is_stopping = 0;

// Libraries are compiled for the very processor that the server has.
std::string describe_processor() {
  std::string text;
  std::ifstream listing("/proc/cpuinfo");
  for (std::string line; std::getline(listing, line) && !line.empty();) {
    for (const char* const name : {"model name", "flags", "Features", "CPU part"}) {
      if (line.starts_with(name)) text += line;
    }
  }
  return text;
}

std::string key_of(Message job) {
  job.push_back(describe_processor());
  for (const HelperFile& file : helper_files()) job.emplace_back(file.text);
  return to_hex(net::sha256(encode_message(job)));
}

class Compiler {
 public:
  Compiler(const HelperOptions& options, const GraphCache& cache)
      : options_(options), cache_(cache) {}

  void serve() {
    while (is_stopping == 0) {
      if (const std::optional<Message> job = worker_.exchange(kWatchInterval)) {
        worker_.post(answer(*job));
        last_job_ = Clock::now();
      } else if (helper_ && (Clock::now() - last_job_ > kIdleTime || helper_->excess())) {
        helper_.reset();
      }
    }
  }

 private:
  Message answer(const Message& job) {
    try {
      return product_of(job);
    } catch (const std::exception& error) {
      helper_.reset();
      return {error.what()};
    }
  }

  Message product_of(const Message& job) {
    const std::optional<std::uint64_t> device = parse_number(job.at(0));
    if (job.size() != 3 || !device || *device >= kMaxDevices)
      throw Error(ErrorKind::kProtocol, "its compiler got a malformed job");
    require_enabled(options_.settings);
    const std::string key = key_of(job);
    if (std::optional<Message> kept = cache_.find(key)) return *std::move(kept);
    const Descriptor turn = wait_for_turn(*device);
    // Another of the user's sessions may have had the same graph.
    if (std::optional<Message> kept = cache_.find(key)) return *std::move(kept);
    if (!helper_) helper_.emplace(options_, [this] { throw_if_abandoned(); });
    Message product = helper_->ask({"compile", options_.kind, torch_version(), job[1], job[2]});
    if (product.size() == kProductParts) cache_.keep(key, product);
    return product;
  }

  Descriptor wait_for_turn(std::uint64_t device) const {
    const Clock::time_point deadline = Clock::now() + options_.settings.time;
    while (Clock::now() < deadline) {
      if (Descriptor turn = cache_.try_turn(device)) return turn;
      throw_if_abandoned();
      std::this_thread::sleep_for(kWatchInterval);
    }
    throw Error(ErrorKind::kRuntime, "your other sessions kept its compiler busy for ",
                format_duration(options_.settings.time));
  }

  void throw_if_abandoned() const {
    if (is_stopping != 0 || worker_.is_closed())
      throw Error(ErrorKind::kRuntime, "its compiler was stopped");
  }

  const HelperOptions& options_;
  const GraphCache& cache_;
  MessageStream worker_{Descriptor(kWorkerChannelDescriptor)};
  std::optional<Helper> helper_;
  Clock::time_point last_job_;
};

}  // namespace

void run_compiler(const HelperOptions& options, const GraphCache& cache) {
  std::signal(SIGTERM, [](int) { is_stopping = 1; });
  std::signal(SIGXFSZ, SIG_IGN);
  prctl(PR_SET_PDEATHSIG, SIGTERM);
  prctl(PR_SET_NAME, "teletensor");
  try {
    Compiler(options, cache).serve();
  } catch (const MessageStream::Closed&) {  // NOLINT(bugprone-empty-catch): the session is over
  }
}

std::string describe_compiler(const HelperOptions& options) {
  require_enabled(options.settings);
  const Message answer = Helper(options, [] {}).ask({"check", options.kind, torch_version()});
  if (answer.size() == 1) throw Error(ErrorKind::kRuntime, answer[0]);
  return answer.at(1);
}

}  // namespace teletensor::server
