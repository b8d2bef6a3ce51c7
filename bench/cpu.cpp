// The cpu backend beside ATen, called directly from C++ in inference mode. Both get the same values
// and the same OpenMP threads. It alternates between them, checks that their results agree, and
// prints a line of JSON for each workload.
//
//   cpu-bench THREADS [PART_OF_A_NAME]

#include <ATen/ATen.h>
#include <ATen/Parallel.h>
#include <c10/core/InferenceMode.h>
#include <malloc.h>

#include <chrono>
#include <iostream>
#include <nlohmann/json.hpp>

#include "examples/gpt2.h"

namespace tt = teletensor;

namespace {

using Ours = const std::vector<tt::Tensor>&;
using Theirs = const std::vector<at::Tensor>&;

constexpr int kRounds = 15;
constexpr double kTrialSeconds = 0.03;
constexpr int kTokens = 32;

struct Workload {
  std::string group;
  std::string name;
  std::vector<tt::Shape> inputs;
  std::function<tt::Tensor(Ours)> ours;
  std::function<at::Tensor(Theirs)> theirs;
};

tt::Tensor copy_of(const at::Tensor& values) {
  return tt::Tensor::from_bytes({static_cast<const std::byte*>(values.data_ptr()), values.nbytes()},
                                values.sizes().vec(), tt::DType::kF32, tt::Device::cpu());
}

// The same model as examples/gpt2.h, with a cache that is allocated once.
class AtenGpt2 {
 public:
  static constexpr std::int64_t kLayers = 6;
  static constexpr std::int64_t kWidth = 768;

  // distilgpt2's shape with random weights: the same work, and no download.
  AtenGpt2() {
    weights["wte.weight"] = at::randn({50257, kWidth}) * 0.05;
    weights["wpe.weight"] = at::randn({1024, kWidth}) * 0.05;
    const auto add = [&](const std::string& name, const tt::Shape& shape) {
      weights[name + ".weight"] = (at::randn(shape) * 0.05) + (shape.size() == 1 ? 1 : 0);
      weights[name + ".bias"] = at::randn({shape.back()}) * 0.05;
    };
    add("ln_f", {kWidth});
    for (int layer = 0; layer < kLayers; ++layer) {
      const std::string block = "h." + std::to_string(layer) + ".";
      add(block + "ln_1", {kWidth});
      add(block + "ln_2", {kWidth});
      add(block + "attn.c_attn", {kWidth, 3 * kWidth});
      add(block + "attn.c_proj", {kWidth, kWidth});
      add(block + "mlp.c_fc", {kWidth, 4 * kWidth});
      add(block + "mlp.c_proj", {4 * kWidth, kWidth});
    }
  }

  at::Tensor generate(const std::vector<std::int64_t>& prompt) const {
    const at::Tensor cache =
        at::empty({kLayers, 2, 1, kWidth / 64, std::ssize(prompt) + kTokens, 64});
    at::Tensor next = at::tensor(prompt);
    std::vector<std::int64_t> tokens;
    for (std::int64_t first = 0; tokens.size() < kTokens;) {
      const std::int64_t count = next.size(0);
      next = logits(next, cache, first).argmax(-1);
      tokens.push_back(next.item<std::int64_t>());
      first += count;
    }
    return at::tensor(tokens);
  }

  std::map<std::string, at::Tensor> weights;

 private:
  at::Tensor logits(const at::Tensor& tokens, const at::Tensor& cache, std::int64_t first) const {
    const std::int64_t count = tokens.size(0);
    at::Tensor x = at::embedding(weights.at("wte.weight"), tokens) +
                   weights.at("wpe.weight").narrow(0, first, count);
    for (int layer = 0; layer < kLayers; ++layer) {
      const std::string block = "h." + std::to_string(layer) + ".";
      const at::Tensor parts = dense(block + "attn.c_attn", norm(block + "ln_1", x))
                                   .view({1, count, 3, -1, 64})
                                   .permute({2, 0, 3, 1, 4});
      cache[layer].narrow(3, first, count).copy_(parts.narrow(0, 1, 2));
      const at::Tensor seen = cache[layer].narrow(3, 0, first + count);
      const at::Tensor mixed =
          at::scaled_dot_product_attention(parts[0], seen[0], seen[1], {}, 0, first == 0);
      x = x + dense(block + "attn.c_proj", mixed.transpose(1, 2).reshape({count, kWidth}));
      x = x + dense(block + "mlp.c_proj",
                    at::gelu(dense(block + "mlp.c_fc", norm(block + "ln_2", x)), "tanh"));
    }
    return at::linear(norm("ln_f", x.narrow(0, count - 1, 1)), weights.at("wte.weight"));
  }

  at::Tensor dense(const std::string& name, const at::Tensor& x) const {
    return at::addmm(weights.at(name + ".bias"), x, weights.at(name + ".weight"));
  }
  at::Tensor norm(const std::string& name, const at::Tensor& x) const {
    return at::layer_norm(x, {kWidth}, weights.at(name + ".weight"), weights.at(name + ".bias"));
  }
};

Workload decoding() {
  const auto theirs = std::make_shared<AtenGpt2>();
  tt::TensorsByName weights;
  for (const auto& [name, values] : theirs->weights) weights[name] = copy_of(values);
  const std::vector<std::int64_t> prompt = {464, 1266, 1517, 546, 257, 13224, 318, 326};
  return {"GPT-2 decoding",
          "8 + 32 tokens",
          {},
          [prompt, ours = example::Gpt2(weights)](Ours) {
            std::vector<std::int64_t> tokens;
            ours.generate(prompt, kTokens, [&](std::int64_t token) { tokens.push_back(token); });
            return tt::Tensor::from(tokens, tt::Device::cpu());
          },
          [prompt, theirs](Theirs) { return theirs->generate(prompt); }};
}

Workload convolution(const char* name, const tt::Shape& image, const tt::Shape& weight,
                     std::int64_t stride) {
  const std::int64_t padding = weight.back() / 2;
  return {"convolution",
          name,
          {image, weight, {weight[0]}},
          [=](Ours in) { return tt::conv(in[0], in[1], in[2], {{stride}, {padding}}); },
          [=](Theirs in) { return at::conv2d(in[0], in[1], in[2], stride, padding); }};
}

std::vector<Workload> single_ops() {
  const auto product = [](const char* name, const tt::Shape& a, const tt::Shape& b) {
    return Workload{"matmul",
                    name,
                    {a, b},
                    [](Ours in) { return tt::matmul(in[0], in[1]); },
                    [](Theirs in) { return at::matmul(in[0], in[1]); }};
  };
  const auto softmax = [](const char* name, const tt::Shape& shape) {
    return Workload{"softmax",
                    name,
                    {shape},
                    [](Ours in) { return tt::softmax(in[0]); },
                    [](Theirs in) { return in[0].softmax(-1); }};
  };
  const auto norm = [](const char* name, std::int64_t rows) {
    return Workload{"layer norm",
                    name,
                    {{rows, 768}, {768}, {768}},
                    [](Ours in) { return tt::layer_norm(in[0], in[1], in[2]); },
                    [](Theirs in) { return at::layer_norm(in[0], {768}, in[1], in[2]); }};
  };
  const auto add = [](const char* name, const tt::Shape& a, const tt::Shape& b) {
    return Workload{"elementwise",
                    name,
                    {a, b},
                    [](Ours in) { return in[0] + in[1]; },
                    [](Theirs in) { return in[0] + in[1]; }};
  };
  const auto sum = [](const char* name, const tt::Shape& axes) {
    return Workload{"reductions",
                    name,
                    {{2048, 2048}},
                    [=](Ours in) { return tt::sum(in[0], axes); },
                    [=](Theirs in) { return in[0].sum(axes); }};
  };
  return {
      product("1024 x 1024 x 1024", {1024, 1024}, {1024, 1024}),
      product("48 of 128 x 64 x 128", {48, 128, 64}, {48, 64, 128}),
      {"matmul",
       "linear 512 x 768 x 3072",
       {{512, 768}, {3072, 768}, {3072}},
       [](Ours in) { return tt::linear(in[0], in[1], in[2]); },
       [](Theirs in) { return at::linear(in[0], in[1], in[2]); }},
      convolution("7x7 stem, 8 x 3 x 224^2", {8, 3, 224, 224}, {64, 3, 7, 7}, 2),
      convolution("3x3, 8 x 64 x 56^2", {8, 64, 56, 56}, {64, 64, 3, 3}, 1),
      convolution("1x1, 8 x 256 x 28^2", {8, 256, 28, 28}, {512, 256, 1, 1}, 1),
      softmax("12288 x 128", {12288, 128}),
      softmax("64 x 50257", {64, 50257}),
      norm("4096 x 768", 4096),
      norm("64 x 768", 64),
      add("add, 2048 x 2048", {2048, 2048}, {2048, 2048}),
      add("add a row, 512 x 768", {512, 768}, {768}),
      add("add, 16", {16}, {16}),
      {"elementwise",
       "exp, 512 x 3072",
       {{512, 3072}},
       [](Ours in) { return tt::exp(in[0]); },
       [](Theirs in) { return in[0].exp(); }},
      {"elementwise",
       "gelu, 512 x 3072",
       {{512, 3072}},
       [](Ours in) { return tt::gelu(in[0]); },
       [](Theirs in) { return at::gelu(in[0]); }},
      sum("sum, 2048 x 2048", {0, 1}),
      sum("sum of each row", {1}),
      sum("sum of each column", {0}),
      {"reductions",
       "max of each row",
       {{2048, 2048}},
       [](Ours in) { return tt::max(in[0], 1); },
       [](Theirs in) { return in[0].amax(1); }},
  };
}

template <class Action>
double seconds_each(int repeats, const Action& action) {
  const auto start = std::chrono::steady_clock::now();
  for (int i = 0; i < repeats; ++i) action();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count() / repeats;
}

bool measure(const Workload& workload) {
  std::vector<at::Tensor> their_inputs;
  std::vector<tt::Tensor> our_inputs;
  our_inputs.reserve(workload.inputs.size());
  for (const tt::Shape& shape : workload.inputs)
    our_inputs.push_back(copy_of(their_inputs.emplace_back(at::randn(shape))));
  const auto ours = [&] { return workload.ours(our_inputs); };
  const auto theirs = [&] { return workload.theirs(their_inputs); };
  const at::Tensor expected = theirs().flatten().to(at::kFloat);
  const double tolerance = workload.inputs.empty() ? 0 : 1e-4 * expected.abs().max().item<double>();
  if (!at::allclose(at::tensor(ours().to_vector<float>()), expected, 0, tolerance)) {
    std::cerr << workload.group << ", " << workload.name << ": the results differ\n";
    return false;
  }
  const int repeats =
      1 + int(kTrialSeconds / seconds_each(workload.inputs.empty() ? 1 : 10, theirs));
  nlohmann::json line = {{"group", workload.group}, {"name", workload.name}};
  for (int round = 0; round < kRounds; ++round) {
    const double our_seconds = seconds_each(repeats, ours);
    line["seconds"].push_back({our_seconds, seconds_each(repeats, theirs)});
  }
  std::cout << line << '\n' << std::flush;
  return true;
}

}  // namespace

int main(int argc, char** argv) {
  // ATen has no cache of CPU memory, and would spend much of its time on page faults. This spares
  // it.
  mallopt(M_MMAP_MAX, 0);
  mallopt(M_TRIM_THRESHOLD, INT_MAX);
  const c10::InferenceMode inference;
  at::manual_seed(0);
  // It sets OpenMP's count, which the cpu backend follows too.
  at::set_num_threads(std::stoi(argc > 1 ? argv[1] : "1"));
  const std::string part = argc > 2 ? argv[2] : "";
  std::vector<Workload> workloads = single_ops();
  if (std::string("GPT-2 decoding").find(part) != std::string::npos)
    workloads.push_back(decoding());
  for (const Workload& workload : workloads) {
    if ((workload.group + " " + workload.name).find(part) != std::string::npos &&
        !measure(workload))
      return 1;
  }
}
