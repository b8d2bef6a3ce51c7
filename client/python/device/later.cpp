#include "client/python/device/later.h"

#include <ATen/EmptyTensor.h>
#include <c10/core/CPUAllocator.h>
#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>
#include <unistd.h>

#include "client/python/device/forward.h"
#include "client/python/device/generator.h"
#include "client/python/device/observer.h"
#include "client/python/device/storages.h"
#include "client/python/device/unobserved.h"
#include "shared/base/huge_pages.h"

namespace py = pybind11;

namespace teletensor::device {
namespace {

using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;

double steady_seconds() { return Seconds(Clock::now().time_since_epoch()).count(); }

// What the connection's thread fills in. That thread may be the last to let go of it, and must
// never need the GIL, so the bytes are not yet a tensor's.
struct Arrival {
  c10::DataPtr bytes;
  std::exception_ptr failure;
  double ended_at = 0;
  std::atomic<bool> has_ended = false;  // The others are not changed once it is set.
};

// A read of the values that a remote tensor has now. Any thread that holds the GIL may use it.
class Read {
 public:
  // It writes a byte to the pipe when it has ended, unless that is -1.
  Read(const at::Tensor& tensor, std::string_view cause, int pipe) {
    TORCH_CHECK_TYPE(tensor.is_privateuseone() && !tensor.key_set().has(c10::DispatchKey::Python),
                     "only a plain remote tensor can be read later; for a DTensor, pass the result "
                     "of to_local() or full_tensor()");
    TORCH_CHECK_TYPE(tensor.layout() == at::kStrided,
                     "only a dense tensor can be read later; pass its to_dense(), or its values()");
    const Unobserved unobserved;
    at::Tensor dense = tensor.resolve_conj().resolve_neg();
    if (!dense.is_non_overlapping_and_dense()) dense = dense.contiguous();
    sizes_ = dense.sizes();
    strides_ = dense.strides();
    dtype_ = dense.scalar_type();
    arrival_->bytes = c10::GetCPUAllocator()->allocate(dense.nbytes());
    raising_in_python([&] {
      device_ = remote_storage(dense.storage()).device;
      observed(cause, *device_, dense.nbytes(), [&] { start(dense, pipe); });
      finish_call(*device_);
    });
  }

  std::optional<double> ended_at() const {
    return arrival_->has_ended ? std::optional(arrival_->ended_at) : std::nullopt;
  }

  // It is one of the program's waits, so it raises this thread's pending error.
  void wait(std::string_view cause, std::optional<double> timeout_s) const {
    // Nothing can have been pending when a read succeeded, and its session may be gone by now.
    if (arrival_->has_ended && !arrival_->failure) return;
    const Seconds timeout(std::clamp(timeout_s.value_or(1e9), 0.0, 1e9));
    const auto deadline = Clock::now() + std::chrono::duration_cast<Clock::duration>(timeout);
    raising_in_python([&] {
      observed(cause, *device_, 0, [&] { device_->stream().await_answer(batch_, deadline); });
    });
    issue_warnings();
  }

  // A failure that it raises is still pending, since this may not be the program's thread.
  at::Tensor values() const {
    TORCH_CHECK(arrival_->has_ended, "the values have not arrived; wait for them first");
    try {
      if (arrival_->failure) std::rethrow_exception(arrival_->failure);
    } catch (const Error& error) {
      throw_for_python(error);
    }
    // Memory of its own lets the result be resized and shared, as that of `.cpu()` can be.
    if (!values_.defined()) {
      values_ = at::detail::empty_cpu({0}, dtype_);
      const std::size_t size_bytes = c10::multiply_integers(sizes_) * c10::elementSize(dtype_);
      values_.storage().set_data_ptr_noswap(std::move(arrival_->bytes));
      values_.storage().set_nbytes(size_bytes);
      values_.unsafeGetTensorImpl()->set_sizes_and_strides(at::IntArrayRef(sizes_),
                                                           at::IntArrayRef(strides_));
    }
    return values_;
  }

 private:
  void start(const at::Tensor& dense, int pipe) {
    const auto end = [arrival = arrival_, pipe](std::exception_ptr failure) {
      arrival->failure = std::move(failure);
      arrival->ended_at = steady_seconds();
      arrival->has_ended = true;
      // A pipe that is full has woken its reader already.
      if (pipe >= 0) std::ignore = ::write(pipe, "", 1);
    };
    if (dense.numel() == 0) return end(nullptr);
    const std::span into(static_cast<char*>(arrival_->bytes.get()), dense.nbytes());
    prefer_huge_pages(into.data(), into.size());
    const StorageId id = remote_storage(dense.storage()).id(Access::kRead);
    batch_ = device_->stream().download_aside(id, offset_bytes(dense), into, end);
  }

  std::shared_ptr<Arrival> arrival_ = std::make_shared<Arrival>();
  std::shared_ptr<Device> device_;
  std::uint64_t batch_ = 0;
  at::DimVector sizes_;
  at::DimVector strides_;
  at::ScalarType dtype_;
  mutable at::Tensor values_;
};

bool has_room(c10::DeviceIndex index, std::int64_t size_bytes) {
  return raising_in_python([&] { return device_at(index)->account().has_room(size_bytes); });
}

// It raises this thread's pending error if the receipts have told of it, and never waits.
void raise_known_failure(c10::DeviceIndex index) {
  raising_in_python([&] {
    client::Stream& stream = device_at(index)->stream();
    stream.has_answered(stream.last_acknowledged());
  });
}

}  // namespace

void define_later(py::module_& module) {
  py::class_<Read>(module, "Read")
      .def(py::init<const at::Tensor&, std::string_view, int>(), py::arg("tensor"),
           py::arg("cause"), py::arg("pipe") = -1)
      .def_property_readonly("ended_at", &Read::ended_at)
      .def("wait", &Read::wait, py::arg("cause"), py::arg("timeout_s") = py::none())
      .def("values", &Read::values);
  module.def("steady_seconds", steady_seconds);
  module.def("draws_of_this_thread", draws_of_this_thread);
  module.def("has_room", has_room);
  module.def("raise_known_failure", raise_known_failure);
}

}  // namespace teletensor::device
