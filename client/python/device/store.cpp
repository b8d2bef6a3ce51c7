#include "client/python/device/store.h"

#include <pybind11/functional.h>
#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

#include "client/python/device/copy.h"
#include "client/python/device/forward.h"
#include "client/python/device/pinned.h"
#include "client/python/device/python.h"
#include "client/python/device/storages.h"
#include "client/store/store.h"
#include "shared/backends/libtorch/types.h"
#include "shared/tensor/shape.h"

namespace teletensor::device {
namespace {

namespace py = pybind11;
using at::Tensor;

constexpr std::size_t kMaxKeptSignatures = 256;

std::shared_ptr<Device> device_for(int index) {
  return raising_in_python([&] { return device_at(c10::DeviceIndex(index)); });
}

// An entry or a draft, with the session that it belongs to.
template <class File>
class Opened {
 public:
  template <class... Arguments>
  explicit Opened(std::shared_ptr<Device> device, const Arguments&... arguments)
      : device_(std::move(device)), file_(raising_in_python([&] {
          return std::make_shared<File>(device_->stream(), arguments...);
        })) {}
  Opened(const Opened&) = delete;
  Opened& operator=(const Opened&) = delete;
  ~Opened() { close(); }

  // A forked child must not touch its parent's session, so there the file is never destroyed.
  void close() {
    if (in_forked_child()) std::ignore = new std::shared_ptr<File>(std::move(file_));
    file_ = nullptr;
  }

 protected:
  template <class Action>
  auto use(const Action& action) const {
    const std::shared_ptr<File> file = file_;  // Another thread may close it while this one waits.
    TORCH_CHECK_VALUE(file, "this entry of the store has been closed");
    return raising_in_python([&] {
      refuse_in_forked_child();
      return action(*file);
    });
  }

  // For a remote tensor, which must be contiguous.
  client::Place place_here(const Tensor& tensor, Access access) const {
    TORCH_CHECK_VALUE(remote_storage(tensor.storage()).device->connection == device_->connection,
                      "a tensor belongs to another session, or to one that has ended");
    return place_of(tensor, access);
  }

  std::shared_ptr<Device> device_;

 private:
  std::shared_ptr<File> file_;
};

void require_plain(const Tensor& tensor) {
  TORCH_CHECK_VALUE((tensor.is_cpu() || tensor.is_privateuseone()) && tensor.is_contiguous() &&
                        !tensor.is_conj() && !tensor.is_neg(),
                    "the store takes contiguous tensors, on the CPU or a remote device");
}

class Draft : public Opened<client::StoreDraft> {
 public:
  Draft(int index, const std::string& name, const std::string& header, std::uint64_t data_bytes)
      : Opened(device_for(index), name, header, data_bytes) {}

  void append(const Tensor& tensor) const {
    require_plain(tensor);
    use([&](client::StoreDraft& draft) {
      if (tensor.is_cpu()) {
        finish_reads(tensor);
        draft.append({static_cast<const char*>(tensor.const_data_ptr()), tensor.nbytes()},
                     std::make_shared<c10::Storage>(tensor.storage()));
      } else {
        const client::Place place = place_here(tensor, Access::kRead);
        draft.append(place.storage, place.offset_bytes, tensor.nbytes());
      }
    });
  }

  void finish() const {
    use([&](client::StoreDraft& draft) {
      draft.finish();
      finish_call(*device_);
    });
  }
};

class Entry : public Opened<client::StoreEntry> {
 public:
  Entry(const std::shared_ptr<Device>& device, const std::string& name)
      : Opened(device, device->id, name) {}

  py::bytes header() const {
    return use([](const client::StoreEntry& entry) { return entry.header(); });
  }
  std::uint64_t data_bytes() const {
    return use([](const client::StoreEntry& entry) { return entry.data_bytes(); });
  }

  // It waits only for a tensor on the CPU.
  void load(std::uint64_t offset, const Tensor& to) const {
    require_plain(to);
    use([&](const client::StoreEntry& entry) {
      if (to.is_cpu())
        return entry.read(offset, {static_cast<char*>(to.mutable_data_ptr()), to.nbytes()});
      const client::Place place = place_here(to, Access::kOverwrite);
      entry.load(offset, place.storage, place.offset_bytes, to.nbytes());
    });
  }

  // As `store::rows`, from the stored tensor that starts at that offset.
  Tensor rows(std::int64_t offset, Shape shape, at::ScalarType dtype, const Tensor& picks,
              std::optional<std::int64_t> seed) {
    require_plain(picks);
    const std::int64_t count = std::exchange(shape.at(0), picks.numel());
    return use([&](const client::StoreEntry& entry) {
      const Layout output = contiguous_layout(libtorch::from_aten(dtype), shape);
      const Layout picked =
          contiguous_layout(libtorch::from_aten(picks.scalar_type()), Shape{shape[0]});
      CallWriter call("store::rows", device_->id, DType::kF32, /*seeded=*/false, 5);
      call.tensor(contiguous_layout(DType::kU8, Shape{0}).view(), {}, entry.id(), 0);
      if (picks.is_cpu()) {
        call.host_tensor(picked.view(), /*wrapped=*/false,
                         {static_cast<const char*>(picks.const_data_ptr()), picks.nbytes()});
      } else {
        const client::Place place = place_here(picks, Access::kRead);
        call.tensor(picked.view(), {}, place.storage, place.offset_bytes / picks.itemsize());
      }
      call.integer(std::int64_t(entry.extent().header_bytes) + offset);
      call.integer(count);
      seed ? call.int_scalar(*seed) : call.none();
      return run(call, output);
    });
  }

 private:
  Tensor run(const CallWriter& call, const Layout& output) {
    if (signatures_.size() == kMaxKeptSignatures) signatures_.clear();
    const std::string bytes = call.signature({output});
    std::shared_ptr<client::EncodedSignature>& known = signatures_[bytes];
    if (!known) known = std::make_shared<client::EncodedSignature>(client::EncodedSignature{bytes});
    const std::shared_ptr<client::EncodedSignature> signature = known;
    make_room(*device_, std::int64_t(output.extent_bytes()));
    StorageId id{};
    device_->stream().run(*signature, call.operands(), {&id, 1});
    Tensor result = libtorch::view_of(adopt_storage(*device_, id, output.extent_bytes()), output);
    confirm_room(*device_);
    finish_call(*device_);
    return result;
  }

  // The GIL guards the map, and is let go while a call waits.
  std::map<std::string, std::shared_ptr<client::EncodedSignature>> signatures_;
};

std::string pull(int index, const std::string& repository, const std::string& revision,
                 const std::string& token, const client::ShowProgress& show) {
  const std::shared_ptr<Device> device = device_for(index);
  return raising_in_python(
      [&] { return client::pull_to_store(device->stream(), {repository, revision, token}, show); });
}

std::string detach(int index) {
  const std::shared_ptr<Device> device = device_for(index);
  raising_in_python([&] { device->stream().detach(); });
  return device->connection->welcome().id;
}

}  // namespace

void define_store(py::module_& module) {
  module.def("pull", pull);
  module.def("detach", detach);
  module.def("share_session", [](int one, int other) {
    return device_for(one)->connection == device_for(other)->connection;
  });
  py::class_<Draft>(module, "Draft")
      .def(py::init<int, const std::string&, const std::string&, std::uint64_t>())
      .def("append", &Draft::append)
      .def("finish", &Draft::finish)
      .def("close", [](Draft& draft) { draft.close(); });
  py::class_<Entry>(module, "Entry")
      .def(py::init([](int index, const std::string& name) {
        return std::make_unique<Entry>(device_for(index), name);
      }))
      .def("header", &Entry::header)
      .def("data_bytes", &Entry::data_bytes)
      .def("load", &Entry::load)
      .def("rows", &Entry::rows)
      .def("close", [](Entry& entry) { entry.close(); });
}

}  // namespace teletensor::device
