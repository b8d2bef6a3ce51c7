// This is what the device puts in its sessions' undo logs; client/connection/undo_log.h says why.
// The `remember` functions come just before the change that they are named for.
#pragma once

#include <ATen/core/Tensor.h>

#include "client/python/device/devices.h"

namespace teletensor::device {

// A change to a remote tensor's sizes, strides or offset.
void remember_layout(const at::Tensor& tensor);
// `tensor.data = replacement` or `set_`, where either is remote.
void remember_data(const at::Tensor& tensor, const c10::Storage& replacement);
// It takes the memory that a storage had until it grew.
void remember_memory(const c10::Storage& storage, c10::DataPtr old_data, std::size_t old_bytes);

// A scope in which tensors are changed for an op, and then that op is sent. Its own failure takes
// those changes back too, whether it is raised at once or later.
class PartOfNextOp {
 public:
  PartOfNextOp();
  PartOfNextOp(const PartOfNextOp&) = delete;
  PartOfNextOp& operator=(const PartOfNextOp&) = delete;
  ~PartOfNextOp();

  struct Change {
    client::UndoLog* log;
    client::UndoLog::Undo undo;
    std::uint64_t held_bytes;
  };
  std::vector<Change> changes;

 private:
  PartOfNextOp* outer_;
  int exceptions_ = std::uncaught_exceptions();
};

// Whether the program has a reference to it. What PyTorch makes inside an op has no state to return
// to.
inline bool is_visible(const at::Tensor& tensor) {
  return tensor.unsafeGetTensorImpl()->pyobj_slot()->load_pyobj() != nullptr;
}

// A backward pass that runs after a failed op sets gradients which have no values. This is called
// as a pass begins and ends, and has the rollback clear them.
void note_backward(bool is_running);

// For before a thread blocks. The wait may bring a failure, and the logs must be complete by then.
void before_waiting();
// For before a failure is raised.
void roll_back();
// For after each call to the device. It drops what is no longer needed, and waits if too much still
// is.
void trim_undo_log(const Device& device);

}  // namespace teletensor::device
