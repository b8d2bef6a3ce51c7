#include "client/cpp/devices/remote_function.h"

namespace teletensor::detail {
namespace {

client::Stream& stream_of(const Device& device) {
  return connection_of(*Internals::state(device))->stream();
}

std::vector<StorageId> ids_of(const std::vector<Tensor>& tensors) {
  std::vector<StorageId> ids;
  for (const Tensor& tensor : tensors) {
    if (tensor.numel() > 0) ids.push_back(id_of(state_of(tensor).storage->buffer.get()));
  }
  return ids;
}

}  // namespace

std::unique_ptr<RemoteFunction> RemoteFunction::capture(
    const Device& device, const Tensors& inputs,
    const std::function<Tensors(const Tensors&)>& function) {
  if (device.kind() != DeviceKind::kRemote || !stream_of(device).has_programs()) return nullptr;
  std::unique_ptr<RemoteFunction> made(new RemoteFunction(device));
  client::Capture capture;
  for (const StorageId id : ids_of(inputs)) capture.add_input(id);
  made->find_outputs(function(inputs), capture);
  made->program_ = capture.end();
  if (!made->program_ || stream_of(device).fault_of(*made->program_)) return nullptr;
  return made;
}

void RemoteFunction::find_outputs(const Tensors& results, client::Capture& capture) {
  std::vector<const Storage*> made;
  for (const Tensor& result : results) {
    Output& output = outputs_.emplace_back(Output{untracked(result)});
    const std::shared_ptr<Storage> storage = std::move(output.view.storage);
    if (result.numel() == 0) continue;
    output.storage = std::ranges::find(made, storage.get()) - made.begin();
    if (output.storage != made.size()) continue;
    made.push_back(storage.get());
    made_bytes_.push_back(storage->size_bytes);
    capture.add_output(id_of(storage->buffer.get()));
  }
}

RemoteFunction::Tensors RemoteFunction::operator()(const Tensors& inputs) const {
  check_limits();
  const DevicePointer& device = Internals::state(device_);
  client::Stream& stream = stream_of(device_);
  std::vector<StorageId> ids(made_bytes_.size());
  stream.replay(*program_, 1, ids_of(inputs), ids, {});
  std::vector<std::shared_ptr<Storage>> made;
  made.reserve(ids.size());
  for (std::size_t i = 0; i < ids.size(); ++i) {
    made.push_back(std::make_shared<Storage>(device, adopt_remote(*device, ids[i], made_bytes_[i]),
                                             made_bytes_[i]));
  }
  if (!stream.account(device->id).has_room(0)) stream.confirm_allocation(device->id);
  Tensors results;
  for (auto [view, storage] : outputs_) {
    view.storage = storage ? made[*storage] : std::make_shared<Storage>(device, nullptr, 0);
    results.push_back(Internals::make(std::move(view)));
  }
  return results;
}

}  // namespace teletensor::detail
