// The memory of a sharded model, and packed products beside float ones. It prints a line of JSON
// for each row, with pairs of our figure and the baseline's.

#include <teletensor/teletensor.h>

#if TELETENSOR_CPU
#include <hwy/targets.h>
#endif

#include <cmath>
#include <cstdlib>
#include <iostream>
#include <nlohmann/json.hpp>

namespace tt = teletensor;
namespace sharding = tt::sharding;

namespace {

using Pairs = std::vector<std::pair<double, double>>;

void print(const std::string& name, const char* unit, const Pairs& pairs, const char* target) {
  std::cout << nlohmann::json{{"name", name}, {"unit", unit}, {"pairs", pairs}, {"target", target}}
            << '\n';
}

struct Net : tt::nn::Module {
  explicit Net(const tt::Device& device) {
    // No size divides by 4, so every parameter is padded.
    while (layers.size() < 8) layers.emplace_back(1023, 1023, device);
  }
  void visit(tt::nn::Visitor& visitor) const override { visitor("layers", layers); }

  std::vector<tt::nn::Linear> layers;
};

struct Footprint {
  double resident_mib = 0;  // Between steps, so parameters and optimizer state.
  double peak_mib = 0;
  double loss = 0;
};

template <class Gather>
Footprint train(const Net& net, const tt::Device& device, const Gather& gather) {
  tt::nn::AdamW optimizer(net.parameters());
  double loss = 0;
  for (int step = 0; step < 2; ++step) {
    tt::Tensor x = tt::ones({16, 1023}, device);
    for (const tt::nn::Linear& layer : net.layers) x = tt::tanh(gather(layer)(x));
    loss = tt::sum(x * x).item<double>();
    optimizer.step(tt::sum(x * x).backward());
  }
  device.synchronize();
  const tt::DeviceStats stats = device.stats();
  return {double(stats.memory_bytes) / 0x1p20, double(stats.peak_memory_bytes) / 0x1p20, loss};
}

void memory(const std::string& link) {
  const auto connect = [&] { return tt::Device::remote(link, {.own_session = true}); };
  tt::manual_seed(0);
  const Net net(tt::Device::host());
  std::vector<Footprint> ranks(4);
  sharding::on_each_rank(sharding::contexts_for({connect(), connect(), connect(), connect()}),
                         [&](const sharding::Context& context) {
                           ranks[context.rank()] = train(
                               context.shard(net), context.device(),
                               [&](const tt::nn::Linear& layer) { return context.gather(layer); });
                         });
  const tt::Device device = connect();
  net.to_device(device);
  const Footprint alone = train(net, device, std::identity());
  // Adam takes the same step from four times the gradient.
  if (!(std::abs(ranks[0].loss - alone.loss) < 1e-2 * alone.loss))
    throw std::runtime_error("the sharded model's loss differs");
  const auto most = [&](double Footprint::* figure) {
    return Pairs{{std::ranges::max(ranks, {}, figure).*figure, alone.*figure}};
  };
  print("a rank of 4: parameters and optimizer", "MiB", most(&Footprint::resident_mib), "<= 0.3");
  print("a rank of 4: peak in a step", "MiB", most(&Footprint::peak_mib), "");
}

template <class Work>
double milliseconds(int repeats, const Work& work) {
  const auto start = std::chrono::steady_clock::now();
  for (int i = 0; i < repeats; ++i) work();
  return std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now() - start)
             .count() /
         repeats;
}

void race(const std::string& format, const tt::PackedTensor& packed, std::int64_t rows,
          const char* target) {
  constexpr int kRounds = 15;
  const tt::Tensor floats = tt::dequantize(packed.astype(tt::DType::kF32)).contiguous();
  const tt::Tensor x = tt::randn({rows, floats.size(1)}, floats.device());
  const tt::Tensor expected = tt::linear(x, floats);
  if (!(tt::max(tt::abs(tt::linear(x, packed) - expected)) < tt::max(tt::abs(expected)) * 1e-4)
           .item<bool>())
    throw std::runtime_error("a packed product differs from the float one");
  const int repeats =
      int(std::max<std::int64_t>((std::int64_t{1} << 27) / (rows * floats.numel()), 1));
  Pairs pairs(kRounds);
  for (auto& [ours, theirs] : pairs) {
    ours = milliseconds(repeats, [&] { tt::linear(x, packed); });
    theirs = milliseconds(repeats, [&] { tt::linear(x, floats); });
  }
  print(format + " to float32, " + std::to_string(rows) + " x " + std::to_string(floats.size(1)) +
            " x " + std::to_string(floats.size(0)),
        "ms", pairs, target);
}

// Comes before the cpu backend's first use. Its own loops, packed and float, ask Highway which to
// run, and oneDNN reads the variable. It is false on a processor that lacks AVX2.
bool hold_to_avx2() {
#if TELETENSOR_CPU
  if ((hwy::SupportedTargets() & HWY_AVX2) == 0) return false;
  hwy::DisableTargets(HWY_AVX2 - 1);  // The better targets have the lower bits.
  return setenv("ONEDNN_MAX_CPU_ISA", "AVX2", 1) == 0;
#else
  return false;
#endif
}

void products(bool held) {
  if (held && !hold_to_avx2()) return;
  const tt::Device cpu = tt::Device::cpu();
  const auto words = [&](const tt::Shape& shape) {
    return tt::randint(INT32_MIN, INT32_MAX, shape, cpu, tt::DType::kI32);
  };
  const std::string where = held ? "held to AVX2: " : "";
  using Sizes = std::array<std::int64_t, 2>;
  for (const auto& [inputs, outputs] : {Sizes{1024, 1024}, Sizes{4096, 4096}, Sizes{4096, 14336}}) {
    const auto nf4 = tt::PackedTensor::quantize_nf4(tt::randn({outputs, inputs}, cpu));
    const auto awq =
        tt::PackedTensor::awq(words({inputs, outputs / 8}), words({inputs / 128, outputs / 8}),
                              tt::rand({inputs / 128, outputs}, cpu, tt::DType::kF16));
    const bool is_main = outputs == 4096;
    for (const std::int64_t rows : {1, 2, 4, 8, 256}) {
      if (rows > 1 && !is_main) break;
      const char* const target = rows > 1 ? "" : !held ? "< 1" : is_main ? "<= 0.7" : "";
      race(where + "NF4", nf4, rows, target);
      race(where + "AWQ", awq, rows, target);
    }
  }
}

}  // namespace

// With a link it measures memory on that server. With none it measures the cpu backend's products,
// and with `--avx2` the same without any later instruction set.
int main(int argc, char** argv) try {
  const bool held = argc > 1 && std::string_view(argv[1]) == "--avx2";
  argc > 1 && !held ? memory(argv[1]) : products(held);
} catch (const std::exception& error) {
  std::cerr << "sharding-bench: " << error.what() << '\n';
  return 1;
}
