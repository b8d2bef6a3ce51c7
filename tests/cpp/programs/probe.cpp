// Does one thing with the C++ library, for a Python test to check.

#include <iostream>

#include "examples/gpt2.h"
#include "shared/base/huge_pages.h"

namespace tt = teletensor;

namespace {

// Destroyed after main returns, and after the hooks that were set when it connected.
tt::Tensor survivor;

void copy_file(const std::string& from, const std::string& to) {
  tt::Metadata metadata;
  const tt::TensorsByName tensors = tt::load_safetensors(from, tt::Device::remote(), &metadata);
  tt::save_safetensors(to, tensors, metadata);
}

// Captures a forward pass, and runs it from its file.
void captured_logits(const std::string& weights, const std::filesystem::path& folder) {
  const tt::Device remote = tt::Device::remote();
  const tt::Tensor tokens = tt::load_safetensors(folder / "tokens", remote).at("tokens");
  {
    const tt::Device recorder = tt::Device::capture();
    const example::Gpt2 model(tt::load_safetensors(weights, recorder));
    example::Gpt2::Cache cache = model.new_cache();
    tt::Graph::finish({model(tt::Graph::input(tokens.shape(), recorder, tokens.dtype()), cache)})
        .save(folder / "graph");
  }
  const tt::Tensor captured = tt::Graph::load(folder / "graph").on(remote)({tokens})[0];
  const example::Gpt2 model(tt::load_safetensors(weights, remote));
  example::Gpt2::Cache cache = model.new_cache();
  tt::save_safetensors(folder / "logits",
                       {{"captured", captured}, {"direct", model(tokens, cache)}});
}

// Prints what a graph of one input makes of [1, 10], and the parameters of a checkpoint's 3x2
// layer.
void print_stored(const std::string& graph, const std::string& checkpoint) {
  const tt::Device host = tt::Device::host();
  const tt::nn::Linear layer(3, 2, host);
  tt::sharding::load_checkpoint(checkpoint, layer);
  const tt::Tensor result =
      tt::Graph::load(graph).on(host)({tt::Tensor::from(std::vector<float>{1, 10}, host)})[0];
  for (const tt::Tensor& tensor : {result, layer.weight.value(), layer.bias.value()}) {
    for (const float value : tensor.to_vector<float>()) std::cout << value << ' ';
    std::cout << '\n';
  }
}

// Returns from main, with tensors alive, once its input closes.
void linger() {
  survivor = tt::ones({1}, tt::Device::remote());
  static const auto* const leaked =
      new tt::Tensor(tt::ones({1}, tt::Device::remote({}, {.own_session = true})));
  std::cout << (survivor.item<int>() + leaked->item<int>()) << '\n' << std::flush;
  std::cin.get();
}

// Sends that many bytes there and back, and prints whether they are the same.
void round_trip(std::int64_t size_bytes) {
  std::vector<std::uint8_t> bytes;
  bytes.reserve(size_bytes);
  tt::prefer_huge_pages(bytes.data(), size_bytes);
  bytes.resize(size_bytes);
  const auto pattern = [](std::uint64_t i) { return std::uint8_t((i >> 12) % 251); };
  for (std::int64_t i = 0; i < size_bytes; i += 4096) bytes[i] = pattern(i);
  const tt::Tensor remote = tt::Tensor::from(bytes, tt::Device::remote());
  std::ranges::fill(bytes, 255);
  remote.read_bytes(std::as_writable_bytes(std::span(bytes)));
  bool same = bytes.back() == 0;
  for (std::int64_t i = 0; i < size_bytes; i += 4096) same &= bytes[i] == pattern(i);
  std::cout << (same ? "same" : "different") << '\n';
}

// Trains with uploads, readbacks and an all-reduce in each step, and prints a digest of all that it
// has read.
void train(const std::string& other_link) {
  const std::vector devices = {tt::Device::remote(), tt::Device::remote(other_link)};
  const auto peers = tt::collective::register_peers(devices);
  tt::manual_seed(0);
  const tt::nn::Linear layer(256, 256, devices[0]);
  tt::nn::AdamW optimizer(layer.parameters());
  std::cout << "ready\n" << std::flush;
  std::cin.get();
  std::string seen;
  for (int step = 0; step < 30; ++step) {
    const tt::Tensor x = tt::randn({64, 256}, tt::Device::host()).to_device(devices[0]);
    const auto own = tt::collective::all_reduce(peers[0], x);
    const auto other = tt::collective::all_reduce(peers[1], tt::ones({64, 256}, devices[1]));
    const tt::Tensor y = layer(own.wait());
    auto before = layer.weight.value().to_vector_async<float>();
    optimizer.step(tt::mean(y * y).backward());
    const std::vector<float> weights = before.get();
    seen.append(reinterpret_cast<const char*>(weights.data()), weights.size() * sizeof(float));
    other.wait();
  }
  std::cout << std::hash<std::string>()(seen) << '\n';
}

}  // namespace

int main(int argc, char** argv) {
  const std::vector<std::string> words(argv + 1, argv + argc);
  try {
    if (words.at(0) == "copy") copy_file(words.at(1), words.at(2));
    if (words.at(0) == "capture") captured_logits(words.at(1), words.at(2));
    if (words.at(0) == "train") train(words.at(1));
    if (words.at(0) == "stored") print_stored(words.at(1), words.at(2));
    if (words.at(0) == "linger") linger();
    if (words.at(0) == "round-trip") round_trip(std::stoll(words.at(1)));
  } catch (const tt::Error& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
