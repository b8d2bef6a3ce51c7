#include "client/python/device/rollback.h"

#include <ranges>

#include "client/python/device/observer.h"
#include "client/python/device/optimizer_watch.h"
#include "client/python/device/storages.h"

namespace teletensor::device {
namespace {

using WeakTensor = c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;

thread_local int backward_passes = 0;
thread_local PartOfNextOp* next_op = nullptr;

bool is_needed(const client::UndoLog& log) { return next_op != nullptr || log.is_needed(); }

void remember(client::UndoLog& log, client::UndoLog::Undo undo, std::uint64_t held_bytes = 0) {
  if (next_op == nullptr) return log.remember(std::move(undo), held_bytes);
  next_op->changes.push_back({&log, std::move(undo), held_bytes});
}

// Memory that only an undo log keeps alive, which the program doesn't count as its own.
class Retained {
 public:
  Retained(std::shared_ptr<Device> device, std::int64_t size_bytes)
      : device_(std::move(device)), size_bytes_(size_bytes) {
    device_->retained_bytes += size_bytes_;
  }
  Retained(const Retained&) = delete;
  Retained& operator=(const Retained&) = delete;
  ~Retained() { device_->retained_bytes -= size_bytes_; }

 private:
  std::shared_ptr<Device> device_;
  std::int64_t size_bytes_;
};

bool is_remote(const c10::Storage& storage) { return find_own_storage(storage) != nullptr; }

// No list of the leaves that have gradients exists, but errors are rare enough to look for them.
void clear_gradients(const client::Connection* session, std::uint64_t position) {
  static std::mutex mutex;
  static std::pair<const client::Connection*, std::uint64_t> last_cleared;
  if (const std::scoped_lock lock(mutex);
      std::exchange(last_cleared, {session, position}) == std::pair(session, position))
    return;
  for_each_tensor_in_python([&](const at::Tensor& tensor) {
    if (!tensor.defined() || !tensor.is_privateuseone() || !tensor.requires_grad()) return;
    at::Tensor& grad = tensor.mutable_grad();
    if (!grad.defined()) return;
    const at::Tensor values = grad.is_sparse() ? grad._values() : grad;
    if (!is_remote(values.unsafeGetTensorImpl()->unsafe_storage())) return;
    const RemoteStorage& storage = remote_storage(values.storage());
    if (storage.device->connection.get() == session && storage.born_at >= position) grad.reset();
  });
}

void remember_gradients() {
  for (const auto& session : all_sessions()) {
    session->undo_log().remember(std::bind_front(clear_gradients, session.get()));
  }
}

}  // namespace

PartOfNextOp::PartOfNextOp() : outer_(std::exchange(next_op, this)) {}

PartOfNextOp::~PartOfNextOp() {
  next_op = outer_;
  if (std::uncaught_exceptions() > exceptions_) {
    for (const Change& change : std::views::reverse(changes)) change.undo(UINT64_MAX);
    return;
  }
  for (Change& change : changes) remember(*change.log, std::move(change.undo), change.held_bytes);
}

// A tensor that is younger than the failure keeps its shape, so that reading it still raises.
void remember_layout(const at::Tensor& tensor) {
  if (!is_visible(tensor) || !is_remote(tensor.unsafeGetTensorImpl()->unsafe_storage())) return;
  const RemoteStorage& storage = remote_storage(tensor.storage());
  client::UndoLog& log = storage.device->live_connection()->undo_log();
  if (!is_needed(log)) return;
  remember(log, [weak = WeakTensor(tensor.getIntrusivePtr()), born_at = storage.born_at,
                 sizes = at::DimVector(tensor.sizes()), strides = at::DimVector(tensor.strides()),
                 offset = tensor.storage_offset()](std::uint64_t position) {
    if (const auto alive = weak.lock(); alive && born_at < position)
      alive->set_sizes_and_strides(at::IntArrayRef(sizes), at::IntArrayRef(strides), offset);
  });
}

void remember_data(const at::Tensor& tensor, const c10::Storage& replacement) {
  if (!tensor.has_storage() || tensor.key_set().has(c10::DispatchKey::Python)) return;
  const c10::Storage& storage = tensor.storage();
  if (!is_remote(storage) && !is_remote(replacement)) return;
  const RemoteStorage& remote = remote_storage(is_remote(replacement) ? replacement : storage);
  client::UndoLog& log = remote.device->live_connection()->undo_log();
  if (!is_needed(log)) return;
  const std::size_t held_bytes =
      storage.use_count() == 1 && !storage.is_alias_of(replacement) ? storage.nbytes() : 0;
  const bool is_here =
      is_remote(storage) && remote_storage(storage).device->connection == remote.device->connection;
  const std::uint64_t born_at = is_here ? remote_storage(storage).born_at : 0;
  const auto retained = is_remote(storage)
                            ? std::make_shared<Retained>(remote_storage(storage).device, held_bytes)
                            : nullptr;
  remember(
      log,
      [weak = WeakTensor(tensor.getIntrusivePtr()), old = tensor.variable_data(), born_at,
       retained](std::uint64_t position) {
        if (auto alive = weak.lock(); alive && born_at < position)
          at::Tensor(std::move(alive)).set_data(old);
      },
      held_bytes);
}

void remember_memory(const c10::Storage& storage, c10::DataPtr old_data, std::size_t old_bytes) {
  const RemoteStorage& now = remote_storage(storage);
  client::UndoLog& log = now.device->live_connection()->undo_log();
  if (!is_needed(log)) return;
  remember(
      log,
      [weak = storage.getWeakStorageImpl(), born_at = now.born_at, old_bytes,
       old = std::make_shared<c10::DataPtr>(std::move(old_data)),
       retained = std::make_shared<Retained>(now.device, old_bytes)](std::uint64_t position) {
        const auto alive = weak.lock();
        if (!alive || born_at >= position) return;
        alive->set_data_ptr_noswap(std::move(*old));
        alive->set_nbytes(old_bytes);
      },
      old_bytes);
}

void note_backward(bool is_running) {
  backward_passes += is_running ? 1 : -1;
  if (!is_running) remember_gradients();
}

void before_waiting() {
  observe_optimizers(/*is_thorough=*/true);
  if (backward_passes > 0) remember_gradients();
}

void roll_back() {
  for (const auto& session : all_sessions()) session->undo_log().update();
  stop_watching_optimizers();
}

void trim_undo_log(const Device& device) {
  client::UndoLog& log = device.connection->undo_log();
  log.update();
  if (!log.is_full()) return;
  observed("synchronize", device, 0, [&] { device.stream().confirm(); });
  log.update();
}

}  // namespace teletensor::device
