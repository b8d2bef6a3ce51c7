#include "tests/cpp/library/devices.h"

namespace teletensor::testing {
namespace {

TT_ON_EACH_DEVICE(Graphs);

TEST(Capture, RunsNothingAndHasNothingToRead) {
  const Device recorder = Device::capture();
  // Neither the memory nor the index would do on a device that runs.
  const Tensor x =
      select(zeros({std::int64_t{1} << 50}, recorder), 0, full({1}, -1, recorder, DType::kI64));
  for (const auto& read : std::vector<std::function<void()>>{
           [&] { x.item<float>(); }, [&] { x.to_vector_async<float>(); }, [&] { nonzero(x); },
           [&] { values_of(x[Slice(0, 0)]); }, [&] { x.to_device(Device::host()); }}) {
    expect_error(ErrorKind::kUnsupported, "has no values", read);
  }
  expect_error(ErrorKind::kUnsupported, "can't have autodiff",
               [&] { static_cast<void>(x.require_grad()); });
  EXPECT_EQ(concat(x), "tensor(float32[1] on " + recorder.name() + ")");
}

TEST(Capture, AGraphPrintsOnlyWhatItsOutputsNeed) {
  const Device recorder = Device::capture();
  const Tensor x = Graph::input({2, 2}, recorder);
  const Tensor unused = exp(x) + Tensor::from(Floats{1}, recorder);
  const Tensor y = sum((x.transpose() * Tensor::from(Floats{1, 2}, recorder)) + 0.5, 0);
  EXPECT_EQ(concat(Graph::finish({y[1]})),
            "%0 = input float32[2, 2]\n"
            "%1 = constant of 8 B\n"
            "%2 = multiply(%0 float32[2, 2] by [1, 2], %1 float32[2])\n"
            "%3 = add(%2 float32[2, 2], 0.5)\n"
            "%4 = sum(%3 float32[2, 2], [0])\n"
            "return %4+1 float32[]\n");
}

TEST_P(Graphs, AModelGivesTheSameResultsSavedAndLoaded) {
  const nn::MultiHeadAttention model(8, 2, Device::host());
  const Tensor input = randn({2, 3, 8}, Device::host());
  const Tensor expected = model(input, {.causal = true}).detach();
  const Device recorder = Device::capture();
  model.to_device(recorder);
  const Scratch folder;
  Graph::finish({model(Graph::input({2, 3, 8}, recorder), {.causal = true})})
      .save(folder.path / "model.ttg");

  const auto run = Graph::load(folder.path / "model.ttg").on(device);
  const std::uint64_t before = device.stats().round_trips;
  const Tensor found = run({input.to_device(device)})[0];
  EXPECT_EQ(device.stats().round_trips, before);
  EXPECT_LT(max(abs(found.to_device(Device::host()) - expected)).item<float>(), 1e-5);
}

TEST_P(Graphs, EachRunStartsAfreshAndLeavesItsInputsAlone) {
  const Device recorder = Device::capture();
  Tensor x = Graph::input({2}, recorder);
  Tensor counter = Tensor::from(Floats{10, 20}, recorder);
  const Tensor constant = Tensor::from(Floats{7}, recorder);
  x *= 2;
  counter[1] += x[0];
  const auto run = Graph::finish({counter + x, constant}).on(device);
  const Tensor input = floats({0, 1, 0, 2})[Slice(1, {}, 2)];
  for (int round = 0; round < 2; ++round) {
    const std::vector<Tensor> outputs = run({input});
    EXPECT_EQ(values_of(outputs[0]), (Floats{12, 26}));
    EXPECT_EQ(values_of(outputs[1]), Floats{7});
    outputs[1].copy_from(0);
  }
  EXPECT_EQ(values_of(input), (Floats{1, 2}));
}

TEST_P(Graphs, AValueIsFreedAfterItsLastUse) {
  const Device recorder = Device::capture();
  Tensor x = Graph::input({1000}, recorder);
  for (int i = 0; i < 20; ++i) x = x + 1;
  const Tensor input = zeros({1000}, device);
  device.reset_peak_memory();
  const std::uint64_t before = device.stats().memory_bytes;
  EXPECT_EQ(Graph::finish({x}).on(device)({input})[0][0].item<int>(), 20);
  EXPECT_EQ(device.stats().peak_memory_bytes - before, 8000U);
}

TEST(Capture, WrongInputsAreRefused) {
  const Device recorder = Device::capture();
  const auto run = Graph::finish({Graph::input({2}, recorder) + 1}).on(Device::host());
  expect_error(ErrorKind::kValue, "it takes 1 inputs, not 0", [&] { run({}); });
  expect_error(ErrorKind::kValue, "input 0 must be float32[2], not float32[3]",
               [&] { run({ones({3}, Device::host())}); });
  expect_error(ErrorKind::kValue, "move it with to_device", [&] { run({ones({2}, recorder)}); });
  expect_error(ErrorKind::kValue, "it needs a Capture device",
               [&] { Graph::finish({ones({2}, Device::host())}); });
}

}  // namespace
}  // namespace teletensor::testing
