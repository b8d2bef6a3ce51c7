// Does one thing with packed weights or experts, for a Python test to check.

#include <teletensor/teletensor.h>

#include <iostream>

namespace tt = teletensor;
namespace sharding = tt::sharding;

namespace {

using Words = std::vector<std::string>;

// IN OUT DEVICE: the packed layer "layer" on the rows "x", and "floats" as NF4.
void packed(const Words& words) {
  const tt::Device device = words.at(3) == "host"       ? tt::Device::host()
                            : words.at(3) == "libtorch" ? tt::Device::remote({}, {.libtorch = true})
                                                        : tt::Device::remote();
  const tt::TensorsByName in = tt::load_safetensors(words.at(1), device);
  const tt::PackedTensor weight = tt::PackedTensor::load(in, "layer");
  const tt::Tensor x = in.at("x").require_grad();
  const tt::Tensor y = tt::linear(x, weight);
  tt::TensorsByName out = {{"weight", tt::dequantize(weight)},
                           {"one", tt::linear(x[0], weight)},
                           {"all", y},
                           {"gradient", tt::sum(y).backward()[x]}};
  if (in.contains("floats")) {
    const tt::PackedTensor own =
        tt::PackedTensor::quantize_nf4(in.at("floats"), weight.layout().block_size);
    out["codes"] = own.parts().codes;
    out["absmax"] = own.parts().scales;
  }
  tt::save_safetensors(words.at(2), out);
}

// FOLDER LINK...: the layer in FOLDER/in, forward and backward. Each rank writes FOLDER/RANK.
void layer(const Words& words) {
  const std::filesystem::path folder = words.at(1);
  const tt::TensorsByName in = tt::load_safetensors(folder / "in", tt::Device::host());
  const sharding::Ownership ownership(in.at("ownership").to_vector<std::int64_t>());
  std::vector<tt::Device> devices;
  for (std::size_t i = 2; i < words.size(); ++i) devices.push_back(tt::Device::remote(words[i]));
  sharding::on_each_rank(
      sharding::meshes_for(devices, ownership.world()), [&](const sharding::Mesh& mesh) {
        const std::int64_t first = ownership.first(mesh.experts.rank());
        const std::int64_t count = ownership.count(mesh.experts.rank());
        const auto own = [&](const std::string& name) {
          return in.at(name)[tt::Slice(first, first + count)];
        };
        const auto projection = [&](const std::string& name) {
          sharding::Projection made = own(name + ".weight");
          if (!in.contains(name + ".lora_A")) return made;
          made.add_adapter({.rank = in.at(name + ".lora_A").size(1), .alpha = 6});
          for (const auto& [part, parameter, rows] :
               made.named_parameters(tt::nn::Selection::kAdapters))
            parameter.set(own(std::string(name).append(".").append(part)));
          return made;
        };
        const sharding::Experts experts =
            mesh.data.shard(sharding::Experts(ownership, mesh.experts.rank(), projection("gate"),
                                              projection("up"), projection("down")));
        const tt::nn::Parameter router = mesh.all.shard(tt::nn::Parameter(in.at("router")));
        const std::string rank = std::to_string(mesh.all.rank());
        const tt::Tensor x = in.at("x" + rank).to_device(mesh.all.device()).require_grad();
        const tt::Tensor y =
            mix(mesh, experts, x, sharding::route(tt::linear(x, mesh.all.gather(router)), 2));
        const tt::autodiff::Gradients gradients = tt::sum(y * y).backward();
        tt::TensorsByName out = {
            {"y", y}, {"x", gradients[x]}, {"router", gradients[router.value()]}};
        for (const auto& [name, parameter, rows] : experts.named_parameters()) {
          if (gradients.contains(parameter.value())) out[name] = gradients[parameter.value()];
        }
        tt::save_safetensors(folder / rank, out);
      });
}

// FOLDER: prints what the checkpoint's values all are, if there is one. Then it saves checkpoints
// of ever higher values, and prints each that is done.
void keep_saving(const Words& words) {
  const tt::nn::Linear unsharded(1024, 1024, tt::Device::host());
  if (std::filesystem::exists(words.at(1))) {
    sharding::load_checkpoint(words.at(1), unsharded);
    const tt::Tensor all = tt::concatenate({unsharded.weight.value().flatten(), unsharded.bias});
    std::cout << tt::min(all).item<int>() << ' ' << tt::max(all).item<int>() << '\n' << std::flush;
  }
  const tt::Device device = tt::Device::remote();
  sharding::on_each_rank(sharding::contexts_for({device, device, device}),
                         [&](const sharding::Context& context) {
                           const tt::nn::Linear sharded = context.shard(unsharded);
                           for (int value = 1; value < 1000; ++value) {
                             for (const tt::nn::Parameter& part : sharded.parameters())
                               part.set(tt::full_like(part.value(), value));
                             sharding::save_checkpoint(words.at(1), sharded, context);
                             if (context.rank() == 0) std::cout << value << '\n' << std::flush;
                           }
                         });
}

}  // namespace

int main(int argc, char** argv) {
  const Words words(argv + 1, argv + argc);
  try {
    if (words.at(0) == "packed") packed(words);
    if (words.at(0) == "layer") layer(words);
    if (words.at(0) == "keep-saving") keep_saving(words);
  } catch (const tt::Error& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
