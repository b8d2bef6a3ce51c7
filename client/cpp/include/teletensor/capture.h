// A Capture device records ops as a graph, to run later or elsewhere.
//
//   Device recorder = Device::capture();
//   model.to_device(recorder);
//   Tensor x = Graph::input({1, 784}, recorder);
//   Graph::finish({model(x)}).save("model.ttg");
//
//   auto run = Graph::load("model.ttg").on(Device::remote());
//   Tensor y = run({image})[0];
//
// Nothing runs on a Capture device, so its tensors can't be read or moved off it, and it has no
// autodiff. A graph has fixed shapes. Every run starts from the recorded values and random seeds.
#pragma once

#include <filesystem>

#include "teletensor/tensor.h"

namespace teletensor {

namespace capture {
struct Program;
}

// It never changes, so any threads may use it.
class TELETENSOR_API Graph {
 public:
  // Takes the inputs in the order in which they were declared, and returns the outputs.
  using Runner = std::function<std::vector<Tensor>(const std::vector<Tensor>&)>;

  // A tensor whose values each run supplies.
  static Tensor input(const Shape& shape, const Device& recorder, DType dtype = DType::kF32);
  // All the inputs so far, and whatever else these tensors depend on. Recording can go on.
  static Graph finish(const std::vector<Tensor>& outputs);

  // Moves the initial values to the device once, for any number of runs.
  Runner on(const Device& device) const;

  // A save replaces the file whole or not at all.
  void save(const std::filesystem::path& path) const;
  static Graph load(const std::filesystem::path& path);

  // One line for each input, initial value and op.
  std::string to_string() const;

 private:
  explicit Graph(std::shared_ptr<const capture::Program> program) : program_(std::move(program)) {}

  std::shared_ptr<const capture::Program> program_;
};

inline std::ostream& operator<<(std::ostream& out, const Graph& graph) {
  return out << graph.to_string();
}

}  // namespace teletensor
