// Stands in for the LibTorch plugin on the simulated GPUs, which ATen's own kernels can't use. It
// runs core ops on the host. Of ATen's it only adds a line to the file $SIMULATED_OP_LOG, and
// leaves their results zero. A line has the op's name, and "asked" if its client waited for the
// shapes.

#include <cstring>
#include <fstream>

#include "shared/backends/host/host_backend.h"
#include "shared/backends/libtorch/allowlist.h"
#include "shared/backends/plugin.h"
#include "shared/base/error.h"

namespace teletensor::simulator {
namespace {

class RecordingKernel final : public Kernel {
 public:
  RecordingKernel(Backend& backend, const Signature& signature)
      : backend_(backend), signature_(signature) {}

  void run(Call& call) override {
    static std::ofstream log([] {
      const char* const path = std::getenv("SIMULATED_OP_LOG");
      return path != nullptr ? path : "/dev/null";
    }());
    log << signature_.op << (signature_.declares_outputs ? "\n" : " asked\n") << std::flush;
    const std::string name = signature_.op.substr(0, signature_.op.find('.'));
    if (!libtorch::is_allowed(name)) throw Error(ErrorKind::kUnsupported, "it is not allowed");
    if (!signature_.declares_outputs) throw Error(ErrorKind::kUnsupported, "it was asked");
    for (const auto& output : signature_.outputs) {
      if (!output) continue;
      const std::uint64_t size_bytes = output->extent_bytes();
      Buffer& buffer = *call.outputs.emplace_back(backend_.allocate({}, size_bytes));
      if (size_bytes > 0) std::memset(backend_.host_address(buffer), 0, size_bytes);
    }
  }

 private:
  Backend& backend_;
  const Signature& signature_;
};

class RecordingBackend final : public host::HostBackend {
 public:
  using HostBackend::HostBackend;

  std::unique_ptr<Kernel> prepare(const Signature& signature) override {
    if (signature.op.starts_with(ops::kPrefix)) return HostBackend::prepare(signature);
    return std::make_unique<RecordingKernel>(*this, signature);
  }
};

struct RecordingPlugin final : Plugin {
  std::unique_ptr<Backend> make_backend(const BackendOptions& options) override {
    return std::make_unique<RecordingBackend>(options.devices.size());
  }
};

}  // namespace
}  // namespace teletensor::simulator

TELETENSOR_PLUGIN(teletensor::simulator::RecordingPlugin)
