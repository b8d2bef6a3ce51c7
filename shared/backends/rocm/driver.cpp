#include "shared/backends/rocm/driver.h"

#include <fcntl.h>

#include <algorithm>
#include <fstream>

#include "shared/base/descriptor.h"

// The tests have a folder that stands in for it.
#ifndef TELETENSOR_ROOT
#define TELETENSOR_ROOT "/"
#endif

namespace teletensor::rocm {
namespace {

namespace fs = std::filesystem;

fs::path root() { return TELETENSOR_ROOT; }

// A container's rules for devices show only when a file is opened.
bool can_open(const fs::path& file) {
  return bool(Descriptor(open(file.c_str(), O_RDWR | O_CLOEXEC)));
}

fs::path folder_of(const Figures& gpu) {
  std::array<char, 32> address{};
  std::snprintf(address.data(), address.size(), "%04x:%02x:%02x.0", int(gpu.at("pci_domain_id")),
                int(gpu.at("pci_bus_id")), int(gpu.at("pci_device_id")));
  return root() / "sys/bus/pci/devices" / address.data();
}

void read(Figures& figures, const char* name, const fs::path& file, std::int64_t unit = 1) {
  if (std::int64_t value = 0; std::ifstream(file) >> value) figures.emplace(name, value / unit);
}

}  // namespace

bool has_driver() { return access((root() / "dev/kfd").c_str(), F_OK) == 0; }

std::vector<fs::path> device_files() {
  std::vector<fs::path> files = {root() / "dev/kfd"};
  std::error_code ignored;
  for (const fs::path& file : fs::directory_iterator(root() / "dev/dri", ignored)) {
    if (file.filename().native().starts_with("renderD")) files.push_back(file);
  }
  return files;
}

void require_driver() {
  if (!has_driver()) {
    throw Error(ErrorKind::kUnsupported,
                "ROCm needs AMD's driver, and there is no /dev/kfd here; install amdgpu, or start "
                "a container with --device /dev/kfd --device /dev/dri");
  }
  const std::vector<fs::path> files = device_files();
  if (files.size() == 1) {
    throw Error(ErrorKind::kUnsupported,
                "/dev/dri has no GPU; start a container with --device /dev/dri, or see whether "
                "rocminfo works");
  }
  const bool has_kfd = can_open(files.front());
  if (has_kfd && std::any_of(files.begin() + 1, files.end(), can_open)) return;
  const std::string why = describe_errno(errno);
  throw Error(ErrorKind::kUnsupported, "can't open ", has_kfd ? "/dev/dri/renderD*" : "/dev/kfd",
              ": ", why,
              "; put this account in the group that owns it, as with `sudo usermod -aG render "
              "$USER` and a new login, or with a container's --group-add");
}

// For an integrated GPU the driver counts only the small part of its memory that is set aside.
void add_memory(Figures& figures) {
  if (figures["is_integrated"] != 0) return;
  read(figures, "device_memory_used", folder_of(figures) / "mem_info_vram_used");
  read(figures, "device_memory_total", folder_of(figures) / "mem_info_vram_total");
}

void add_activity(Figures& figures) {
  read(figures, "utilization", folder_of(figures) / "gpu_busy_percent");
  read(figures, "memory_usage", folder_of(figures) / "mem_busy_percent");
  // A GPU may have only the second of two sensors.
  std::error_code ignored;
  for (const fs::path& sensors : fs::directory_iterator(folder_of(figures) / "hwmon", ignored)) {
    read(figures, "temperature", sensors / "temp1_input", 1000);
    read(figures, "temperature", sensors / "temp2_input", 1000);
    read(figures, "power_draw", sensors / "power1_average", 1000);
    read(figures, "power_draw", sensors / "power1_input", 1000);
    read(figures, "sm_clock", sensors / "freq1_input", 1'000'000);
  }
}

}  // namespace teletensor::rocm
