#include "client/python/device/registered_kernels.h"

namespace teletensor::device {
namespace {

// The newest comes first. It is null if there is none.
using Kernels = std::list<c10::impl::AnnotatedKernel>;
const Kernels* kernels_of(const c10::OperatorHandle& op, c10::DispatchKey key);

template <class KernelsByKey>
const Kernels* find_in(const KernelsByKey& by_key, c10::DispatchKey key) {
  const auto found = by_key.find(key);
  return found != by_key.end() ? &found->second : nullptr;
}

// An explicit instantiation may name private members.
template <auto kDefinition, auto kKernels>
struct DispatcherAccess {
  friend const Kernels* kernels_of(const c10::OperatorHandle& op, c10::DispatchKey key) {
    return find_in((op.*kDefinition)->op.*kKernels, key);
  }
};
template struct DispatcherAccess<&c10::OperatorHandle::operatorDef_,
                                 &c10::impl::OperatorEntry::kernels_>;

// Python's sources have all sorts of names, such as "<stdin>".
bool is_compiled(const c10::impl::AnnotatedKernel& kernel) {
  return std::ranges::any_of(
      std::array{".cpp:", ".cc:", ".cxx:", ".c:", ".cu:", ".cuh:", ".hip:", ".mm:", ".h:", ".hpp:",
                 "RegisterOperators"},
      [&](const char* part) { return kernel.debug.find(part) != std::string::npos; });
}

}  // namespace

const c10::KernelFunction* find_oldest_compiled_kernel(const c10::OperatorHandle& op,
                                                       c10::DispatchKey key) {
  const Kernels* const kernels = kernels_of(op, key);
  return kernels != nullptr && is_compiled(kernels->back()) ? &kernels->back().kernel : nullptr;
}

bool has_python_kernel(const c10::OperatorHandle& op, c10::DispatchKey key) {
  const Kernels* const kernels = kernels_of(op, key);
  return kernels != nullptr && !is_compiled(kernels->front());
}

}  // namespace teletensor::device
