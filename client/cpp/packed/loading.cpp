// A layer's packed weight, under the names that its library gives the parts.

#include <nlohmann/json.hpp>

#include "client/cpp/ops/checks.h"
#include "shared/ops/core/packed.h"
#include "teletensor/packed.h"

namespace teletensor {

using namespace detail;

namespace {

class Layer {
 public:
  Layer(const TensorsByName& checkpoint, const std::string& name)
      : checkpoint_(checkpoint), prefix_(name.empty() || name.ends_with('.') ? name : name + ".") {}

  bool has(const std::string& part) const { return checkpoint_.contains(prefix_ + part); }

  const Tensor& operator[](const std::string& part) const {
    ops::require(has(part), "there is no '", printable(prefix_ + part),
                 "'; if the checkpoint is several files, merge them all");
    return checkpoint_.at(prefix_ + part);
  }

 private:
  const TensorsByName& checkpoint_;
  std::string prefix_;
};

constexpr const char* kNf4State = "weight.quant_state.bitsandbytes__nf4";

// With double quantization, each maximum is a code into a table, times a scale, plus an offset.
Tensor nested_maxima(const Layer& layer, const nlohmann::json& state) {
  const Tensor& codes = layer["weight.absmax"];
  const Tensor& scales = layer["weight.nested_absmax"];
  const Tensor& table = layer["weight.nested_quant_map"];
  const auto block = state.at("nested_blocksize").get<std::int64_t>();
  ops::require(block > 0 && codes.dtype() == DType::kU8 && table.shape() == Shape{256} &&
                   scales.shape() == Shape{divide_up(codes.numel(), block)},
               "its nested maxima don't fit together");
  const Tensor blocks = floor_divide(arange(codes.numel(), codes.device()), block);
  return (select(table, 0, codes.flatten()) * select(scales, 0, blocks)) +
         state.at("nested_offset").get<float>();
}

PackedTensor load_nf4(const Layer& layer) try {
  constexpr std::int64_t kMaxStateBytes = 4096;
  ops::require(layer[kNf4State].numel() <= kMaxStateBytes, "its quant_state is too long");
  // Both are asked for before either is awaited.
  auto levels = layer["weight.quant_map"].to_vector_async<float>();
  const auto state = nlohmann::json::parse(layer[kNf4State].to_vector<std::uint8_t>());
  ops::require(std::ranges::equal(levels.get(), ops::kNf4Levels), "its quant_map is not NF4's");
  const auto dtype = state.at("dtype").get<std::string>();
  const auto* const found = std::ranges::find(kDTypes, dtype, &DTypeInfo::name);
  ops::require(found != kDTypes.end(), "its dtype '", printable(dtype), "' is unknown");
  // `quant_storage` may have given the bytes another dtype.
  return {
      {PackedFormat::kNf4, state.at("shape").get<Shape>(), DType(found - kDTypes.begin()),
       state.at("blocksize").get<std::int64_t>()},
      {reinterpreted(layer["weight"], DType::kU8),
       layer.has("weight.nested_absmax") ? nested_maxima(layer, state) : layer["weight.absmax"]}};
} catch (const nlohmann::json::exception& error) {
  throw Error(ErrorKind::kValue, "its quant_state is damaged: ", printable(error.what()));
}

}  // namespace

PackedTensor PackedTensor::load(const TensorsByName& checkpoint, const std::string& layer) {
  const Layer parts(checkpoint, layer);
  return naming(concat("can't load the packed weight of '", printable(layer), "'"), [&] {
    if (parts.has(kNf4State)) return load_nf4(parts);
    ops::require(!parts.has("weight.quant_state.bitsandbytes__fp4"),
                 "it is FP4; quantize it with bnb_4bit_quant_type=\"nf4\"");
    ops::require(!parts.has("g_idx"), "it is GPTQ; only AWQ and NF4 are supported");
    ops::require(parts.has("qweight"), "there is neither AWQ's qweight nor NF4's quant_state; ",
                 parts.has("weight") ? "it is not packed, so use its weight as it is"
                                     : "name the layer, without \".weight\"");
    return awq(parts["qweight"], parts["qzeros"], parts["scales"]);
  });
}

}  // namespace teletensor
