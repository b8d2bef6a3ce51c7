#include "tests/cpp/conformance/counting_backend.h"

#include "shared/backends/host/host_backend.h"
#include "shared/backends/plugin.h"

using namespace teletensor;

std::set<std::string>& counted_ops() {
  static std::set<std::string> names;
  return names;
}

namespace {

struct CountingBackend final : host::HostBackend {
  std::unique_ptr<Kernel> prepare(const Signature& signature) override {
    counted_ops().insert(signature.op);
    return HostBackend::prepare(signature);
  }
};

struct CountingPlugin final : Plugin {
  std::unique_ptr<Backend> make_backend(const BackendOptions& /*options*/) override {
    return std::make_unique<CountingBackend>();
  }
};

}  // namespace

TELETENSOR_PLUGIN(CountingPlugin)
