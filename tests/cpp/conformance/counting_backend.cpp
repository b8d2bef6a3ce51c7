#include "tests/cpp/conformance/counting_backend.h"

#include "shared/backends/host/host_backend.h"

using namespace teletensor;

std::set<std::string>& counted_ops() {
  static std::set<std::string> names;
  return names;
}

extern "C" [[gnu::visibility("default")]] Backend* teletensor_make_backend(
    const BackendOptions& /*options*/) {
  struct Counting final : host::HostBackend {
    std::unique_ptr<Kernel> prepare(const Signature& signature) override {
      counted_ops().insert(signature.op);
      return HostBackend::prepare(signature);
    }
  };
  return new Counting;
}
