// Does one thing with the C++ library, for a Python test to check.

#include <iostream>

#include "examples/gpt2.h"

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
  std::vector<std::uint8_t> bytes(size_bytes);
  const auto pattern = [](std::uint64_t i) { return std::uint8_t((i >> 12) % 251); };
  for (std::int64_t i = 0; i < size_bytes; i += 4096) bytes[i] = pattern(i);
  const tt::Tensor remote = tt::Tensor::from(bytes, tt::Device::remote());
  std::ranges::fill(bytes, 255);
  remote.read_bytes(std::as_writable_bytes(std::span(bytes)));
  bool same = bytes.back() == 0;
  for (std::int64_t i = 0; i < size_bytes; i += 4096) same &= bytes[i] == pattern(i);
  std::cout << (same ? "same" : "different") << '\n';
}

}  // namespace

int main(int argc, char** argv) {
  const std::vector<std::string> words(argv + 1, argv + argc);
  try {
    if (words.at(0) == "copy") copy_file(words.at(1), words.at(2));
    if (words.at(0) == "capture") captured_logits(words.at(1), words.at(2));
    if (words.at(0) == "linger") linger();
    if (words.at(0) == "round-trip") round_trip(std::stoll(words.at(1)));
  } catch (const tt::Error& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
