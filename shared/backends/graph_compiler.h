// A GraphCompiler turns a client's graphs into libraries for a worker, which can start no program
// itself. To the worker a graph is only bytes. It is for one thread at a time.
#pragma once

#include <chrono>
#include <filesystem>
#include <functional>
#include <string>

namespace teletensor {

inline constexpr std::size_t kMaxGraphBytes = std::size_t{32} << 20;

class GraphCompiler {
 public:
  struct Job {
    std::uint32_t device_index = 0;
    std::string target;  // All else that the library depends on, as shared/compilation reads it.
    std::string graph;
  };

  // It gets the library's interface, as text, and its file, which lasts only for the call.
  using Load = std::function<void(const std::string&, const std::filesystem::path&)>;

  virtual ~GraphCompiler() = default;

  // Abandons a job that is under way. Both throw why the graph can't be compiled.
  virtual void start(Job job) = 0;
  // Waits for at most that long, and says whether it has called `load`.
  virtual bool finish(std::chrono::milliseconds limit, const Load& load) = 0;
};

}  // namespace teletensor
