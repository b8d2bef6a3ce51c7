// The simulated NCCL and RCCL leave files, which show what they have been asked to do.
#pragma once

#include <algorithm>
#include <filesystem>

namespace teletensor::testing {

inline std::filesystem::path simulator_folder() {
  const char* const given = std::getenv("TELETENSOR_SIMULATOR_FOLDER");
  return given != nullptr ? given : "/dev/shm";
}

// How many of the simulator's files have that in their names.
inline std::ptrdiff_t count_files(std::string_view part) {
  return std::ranges::count_if(
      std::filesystem::directory_iterator(simulator_folder()), [&](const auto& file) {
        return file.path().filename().native().find(part) != std::string::npos;
      });
}

}  // namespace teletensor::testing
