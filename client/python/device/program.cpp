#include "client/python/device/program.h"

#include <c10/core/DefaultDtype.h>
#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

#include "client/python/device/capturing.h"
#include "client/python/device/forward.h"
#include "client/python/device/python.h"
#include "client/python/device/stopwatch.h"
#include "client/python/device/storages.h"
#include "shared/backends/libtorch/settings.h"
#include "shared/backends/libtorch/types.h"

namespace py = pybind11;

namespace teletensor::device {
namespace {

using Tensors = std::vector<at::Tensor>;

bool is_plain(const at::Tensor& tensor) {
  return tensor.is_privateuseone() && tensor.has_storage() && !tensor.is_conj() &&
         !tensor.is_neg() && !tensor.key_set().has(c10::DispatchKey::Python) &&
         !(tensor.requires_grad() && at::GradMode::is_enabled()) &&
         find_own_storage(tensor.storage()) != nullptr;
}

Layout layout_of(const at::Tensor& tensor) {
  return {libtorch::from_aten(tensor.scalar_type()), tensor.sizes().vec(), tensor.strides().vec()};
}

// Tensors' distinct storages, in the order in which they first come.
class Storages {
 public:
  explicit Storages(const Tensors& tensors = {}) {
    for (const at::Tensor& tensor : tensors) add(tensor.storage());
  }

  std::size_t add(const c10::Storage& storage) {
    const auto [found, is_new] = places_.emplace(storage.unsafeGetStorageImpl(), all.size());
    if (is_new) all.push_back(storage);
    return found->second;
  }

  std::vector<c10::Storage> all;

 private:
  ska::flat_hash_map<const c10::StorageImpl*, std::size_t> places_;
};

// Everything about the inputs that a program depends on, or None if they can't be a program's.
py::object program_key(const Tensors& inputs) {
  if (inputs.empty() || !std::ranges::all_of(inputs, is_plain) || Capturing::current() != nullptr)
    return py::none();
  const Device& device = *remote_storage(inputs.front().storage()).device;
  if (!device.connection->stream().has_programs()) return py::none();
  ByteWriter key;
  key.put_fixed(std::uint64_t(reinterpret_cast<std::uintptr_t>(&device)));
  key.put_uint(libtorch::current_settings(device.is_gpu()));
  key.put_enum(c10::get_default_dtype_as_scalartype());
  Storages storages;
  for (const at::Tensor& input : inputs) {
    if (remote_storage(input.storage()).device.get() != &device) return py::none();
    key.put_uint(storages.add(input.storage()));
    key.put_uint(input.storage_offset());
    key.put_enum(input.scalar_type());
    key.put_uint(input.dim());
    for (const std::int64_t size : input.sizes()) key.put_uint(size);
    for (const std::int64_t stride : input.strides()) key.put_uint(stride);
  }
  return py::bytes(key.view());
}

// The inputs of each call must have the same key.
class Program {
 public:
  explicit Program(const Tensors& inputs)
      : device_(remote_storage(inputs.at(0).storage()).device) {}

  // False if the function, which returns a list of tensors, can't be a program. None of its ops has
  // run either way.
  bool capture(const Tensors& inputs, const py::function& function) {
    Storages storages(inputs);
    client::Capture& capture = *raising_in_python([] { return &Capturing::begin().capture(); });
    try {
      for (const c10::Storage& input : storages.all) capture.add_input(id_of(input));
      if (!find_outputs(function().cast<Tensors>(), storages, capture)) {
        Capturing::abandon();
        return false;
      }
    } catch (...) {
      const bool was_refused = capture.refusal().has_value();
      Capturing::abandon();
      if (!was_refused) throw;
      return false;
    }
    for (const c10::Storage& input : storages.all)
      accesses_.push_back(capture.writes(id_of(input)) ? Access::kUpdate : Access::kRead);
    try {
      captured_ = Capturing::end();
    } catch (const Error&) {
      return false;
    }
    return !captured_->is_empty();
  }

  Tensors run(const Tensors& inputs) const {
    const Stopwatch stopwatch;
    return raising_in_python([&] {
      std::vector<c10::Storage> storages = Storages(inputs).all;
      std::vector<StorageId> input_ids;
      input_ids.reserve(storages.size());
      for (const c10::Storage& input : storages)
        input_ids.push_back(remote_storage(input).id(accesses_.at(input_ids.size())));
      std::vector<StorageId> made(made_bytes_.size());
      make_room(*device_, std::reduce(made_bytes_.begin(), made_bytes_.end(), std::int64_t{0}));
      captured_->replay(1, input_ids, made);
      for (std::size_t i = 0; i < made.size(); ++i)
        storages.push_back(adopt_storage(*device_, made[i], made_bytes_[i]));
      Tensors results;
      for (const auto& [storage, layout, offset] : outputs_) {
        results.push_back(libtorch::view_of(
            storage ? storages[*storage] : allocate_storage(*device_, 0), layout, offset));
      }
      confirm_room(*device_);
      finish_call(*device_);
      return results;
    });
  }

 private:
  struct Output {
    std::optional<std::size_t> storage;  // Among the inputs' and then the new ones, unless empty.
    Layout layout;
    std::int64_t offset;
  };

  static StorageId id_of(const c10::Storage& storage) {
    return remote_storage(storage).id(Access::kRead);
  }

  // The results are freed before the capture ends, so the server never allocates them.
  bool find_outputs(const Tensors& results, Storages storages, client::Capture& capture) {
    for (const at::Tensor& result : results) {
      if (!is_plain(result) || remote_storage(result.storage()).device != device_) return false;
      Output& output =
          outputs_.emplace_back(std::nullopt, layout_of(result), result.storage_offset());
      if (result.storage().nbytes() == 0) continue;
      const std::size_t known = storages.all.size();
      output.storage = storages.add(result.storage());
      if (output.storage != known) continue;
      if (!capture.add_output(id_of(result.storage()))) return false;
      made_bytes_.push_back(std::int64_t(result.storage().nbytes()));
    }
    return true;
  }

  std::shared_ptr<Device> device_;
  std::unique_ptr<Captured> captured_;
  std::vector<Access> accesses_;  // By the inputs' storages.
  std::vector<std::int64_t> made_bytes_;
  std::vector<Output> outputs_;
};

}  // namespace

void define_program(py::module_& module) {
  module.def("program_key", program_key);
  py::class_<Program>(module, "Program")
      .def(py::init<const Tensors&>())
      .def("capture", &Program::capture)
      .def("run", &Program::run);
}

}  // namespace teletensor::device
