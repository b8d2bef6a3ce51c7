// Trains a classifier to tell the arms of a spiral apart.
//
//   train [DEVICE [WEIGHTS.safetensors]]

#include <teletensor/teletensor.h>

#include <iostream>
#include <numbers>

#include "choose_device.h"

namespace tt = teletensor;

namespace {

constexpr int kArms = 3;

struct Classifier : tt::nn::Module {
  explicit Classifier(const tt::Device& device)
      : first(2, 64, device), second(64, 64, device), last(64, kArms, device) {}

  void visit(tt::nn::Visitor& visitor) const override {
    visitor("first", first)("second", second)("last", last);
  }

  tt::Tensor operator()(const tt::Tensor& points) const {
    return last(tt::gelu(second(tt::gelu(first(points)))));
  }

  tt::nn::Linear first, second, last;
};

struct Batch {
  Batch(std::int64_t size, const tt::Device& device) : arms(tt::randint(0, kArms, {size}, device)) {
    const tt::Tensor radius = 0.1 + tt::rand({size}, device);
    const tt::Tensor angle =
        (arms * (2 * std::numbers::pi / kArms)) + (5 * radius) + (0.2 * tt::randn({size}, device));
    points = tt::stack({radius * tt::cos(angle), radius * tt::sin(angle)}, 1);
  }

  tt::Tensor arms;
  tt::Tensor points;
};

void train(const tt::Device& device, const char* weights_path) {
  tt::manual_seed(0);
  const Classifier model(device);
  tt::nn::AdamW optimizer(model.parameters(), {.learning_rate = 0.01});
  for (int step = 1; step <= 300; ++step) {
    const Batch batch(128, device);
    const tt::Tensor loss = tt::nn::cross_entropy(model(batch.points), batch.arms);
    optimizer.step(loss.backward());
    // Only this line waits for the device.
    if (step == 1 || step % 50 == 0)
      std::cout << "step " << step << ": loss " << loss.item<float>() << '\n';
  }

  const tt::autodiff::NoGrad inference;
  const Batch test(1000, device);
  const auto right = tt::sum(tt::argmax(model(test.points), 1) == test.arms).item<int>();
  std::cout << right << " of 1000 new points are right, on " << device << '\n';
  if (weights_path != nullptr) model.save(weights_path);
}

}  // namespace

int main(int argc, char** argv) {
  if (argc > 3 || (argc > 1 && argv[1][0] == '-')) {
    std::cerr << "usage: train [DEVICE [WEIGHTS.safetensors]]\n" << example::kDeviceHelp;
    return 2;
  }
  try {
    train(example::choose_device(argc > 1 ? argv[1] : "cpu"), argc > 2 ? argv[2] : nullptr);
  } catch (const tt::Error& error) {
    std::cerr << "train: " << error.what() << '\n';
    return 1;
  }
}
