// An UploadWatch lasts for one upload, and tells a notebook's progress bar how far that has come.
#pragma once

#include "client/python/device/devices.h"
#include "client/python/device/python.h"

namespace teletensor::device {

class UploadWatch {
 public:
  static inline std::atomic<bool> is_on = false;

  UploadWatch(const client::Stream& stream, std::uint64_t size_bytes)
      : stream_(stream), first_bytes_(stream.uploaded_bytes()), size_bytes_(size_bytes) {
    if (is_on) current = this;
  }
  UploadWatch(const UploadWatch&) = delete;
  UploadWatch& operator=(const UploadWatch&) = delete;
  ~UploadWatch() { current = nullptr; }

  // For a thread that is blocked, which may be in an upload. Other threads' uploads count too.
  static void report_wait() {
    if (current == nullptr) return;
    const std::uint64_t done_bytes = current->stream_.uploaded_bytes() - current->first_bytes_;
    report_upload_in_python(std::min(done_bytes, current->size_bytes_ - 1), current->size_bytes_);
  }

  void finish() const {
    if (is_on) report_upload_in_python(size_bytes_, size_bytes_);
  }

 private:
  static inline thread_local const UploadWatch* current = nullptr;

  const client::Stream& stream_;
  std::uint64_t first_bytes_;
  std::uint64_t size_bytes_;
};

}  // namespace teletensor::device
