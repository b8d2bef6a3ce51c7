// A library that a Python test loads, so that FakeTensorMode can make CUDA tensors with a PyTorch
// that was built without CUDA. All that it lacks for that is a way to make such a device current.

#include <c10/core/impl/FakeGuardImpl.h>

extern "C" [[gnu::visibility("default")]] void teletensor_fake_cuda() {
  static const c10::impl::FakeGuardImpl<c10::DeviceType::CUDA> kGuard;
  c10::impl::DeviceGuardImplRegistrar(c10::DeviceType::CUDA, &kGuard);
}
