// This is GPT-2, for the weights of a Hugging Face checkpoint such as distilbert/distilgpt2.
#pragma once

#include <teletensor/teletensor.h>

#include <string>
#include <utility>
#include <vector>

namespace example {

namespace tt = teletensor;

class Gpt2 {
 public:
  using Cache = std::vector<tt::nn::KvCache>;

  explicit Gpt2(tt::TensorsByName weights) : weights_(std::move(weights)) {
    if (weights_.contains("transformer.wte.weight")) prefix_ = "transformer.";
    tokens_ = weight("wte.weight");
    while (weights_.contains(prefix_ + "h." + std::to_string(layers_) + ".ln_1.weight")) ++layers_;
  }

  Cache new_cache() const { return Cache(layers_); }

  // The logits of what follows the tokens, which are [batch, count] and come after those in the
  // cache.
  tt::Tensor operator()(const tt::Tensor& tokens, Cache& cache) const {
    const std::int64_t first = cache.empty() ? 0 : cache.front().length();
    const tt::Tensor& positions = weight("wpe.weight");
    if (first + tokens.size(1) > positions.size(0)) {
      throw tt::Error(tt::ErrorKind::kValue, "this model reads at most ", positions.size(0),
                      " tokens; ask for fewer");
    }
    tt::Tensor x =
        tt::embedding(tokens_, tokens) + positions[tt::Slice(first, first + tokens.size(1))];
    for (std::size_t layer = 0; layer < layers_; ++layer) {
      const std::string block = "h." + std::to_string(layer) + ".";
      x = x + dense(block + "attn.c_proj",
                    attend(dense(block + "attn.c_attn", norm(block + "ln_1", x)), cache[layer]));
      x = x + dense(block + "mlp.c_proj",
                    tt::gelu_tanh(dense(block + "mlp.c_fc", norm(block + "ln_2", x))));
    }
    return tt::linear(norm("ln_f", x[{tt::Slice(), -1}]), tokens_);
  }

  // Greedy decoding. Each token stays on the device for the next step, and is read back once.
  template <class OnToken>
  void generate(const std::vector<std::int64_t>& prompt, int count, const OnToken& on_token) const {
    Cache cache = new_cache();
    tt::Tensor next = tt::Tensor::from(prompt, tokens_.device()).unsqueeze(0);
    for (int i = 0; i < count; ++i) {
      next = tt::argmax((*this)(next, cache), -1, true);
      on_token(next.item<std::int64_t>());
    }
  }

 private:
  static constexpr std::int64_t kHeadDepth = 64;  // In every size of GPT-2.

  const tt::Tensor& weight(const std::string& name) const {
    const auto found = weights_.find(prefix_ + name);
    if (found != weights_.end()) return found->second;
    throw tt::Error(tt::ErrorKind::kValue, "the checkpoint has no ", name,
                    ", so it is not GPT-2's");
  }

  // GPT-2 stores these weights as [inputs, outputs].
  tt::Tensor dense(const std::string& name, const tt::Tensor& x) const {
    return tt::matmul(x, weight(name + ".weight")) + weight(name + ".bias");
  }

  tt::Tensor norm(const std::string& name, const tt::Tensor& x) const {
    return tt::layer_norm(x, weight(name + ".weight"), weight(name + ".bias"));
  }

  static tt::Tensor attend(const tt::Tensor& stacked, tt::nn::KvCache& cache) {
    const tt::Tensor parts = stacked.reshape({stacked.size(0), stacked.size(1), 3, -1, kHeadDepth})
                                 .permute({2, 0, 3, 1, 4});
    return cache.attend(parts[0], parts[1], parts[2]).transpose(1, 2).flatten(2);
  }

  tt::TensorsByName weights_;
  std::string prefix_;
  tt::Tensor tokens_;
  std::size_t layers_ = 0;
};

}  // namespace example
