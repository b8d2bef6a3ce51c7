// The capture backend records ops instead of computing. Any thread may use it.
#pragma once

#include <mutex>

#include "shared/backends/capture/program.h"

namespace teletensor::capture {

class CaptureBackend final : public Backend {
 public:
  std::vector<DeviceName> devices() const override { return {{"capture", 0}}; }
  // An initial value. It is written before any op uses it, and never after.
  std::unique_ptr<Buffer> allocate(DeviceId device, std::uint64_t size_bytes) override;
  void write(Buffer& buffer, std::uint64_t offset_bytes, std::string_view from) override;
  void read(Buffer& buffer, std::uint64_t offset_bytes, std::span<char> into) override;
  std::unique_ptr<Kernel> prepare(const Signature& signature) override;
  void synchronize() override {}

  std::unique_ptr<Buffer> declare_input(const Layout& layout);

  // The inputs, and what else the outputs depend on.
  Program finish(const std::vector<std::pair<Layout, View>>& outputs) const;

 private:
  class Recorder;

  // In the recording, slots are numbered as they come.
  struct Recorded {
    Step step;
    Slot first_output = 0;
  };

  mutable std::mutex mutex_;
  Slot next_slot_ = 0;
  std::vector<std::pair<Slot, Layout>> inputs_;
  std::vector<std::pair<Slot, std::shared_ptr<std::string>>> constants_;
  std::vector<Recorded> steps_;
};

}  // namespace teletensor::capture
