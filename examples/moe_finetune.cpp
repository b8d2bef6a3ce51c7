// Fine-tunes a mixture-of-experts layer with LoRA over NF4 experts, on 2 expert ranks × 2 data
// ranks. Each of the four devices holds a quarter of the experts' weights.
//
//   moe_finetune [--adapters FOLDER] [LINK LINK LINK LINK]
//
// With no links it starts four servers on this machine. Repeating a link takes that server's next
// device. It saves what it has learned in the folder, and resumes from there.

#include <teletensor/teletensor.h>

#include <cmath>
#include <iostream>
#include <map>

namespace tt = teletensor;
namespace sharding = tt::sharding;

namespace {

constexpr int kSteps = 30;
constexpr std::int64_t kExpertRanks = 2;
constexpr std::size_t kDevices = 4;
constexpr std::int64_t kExperts = 8;
constexpr std::int64_t kHidden = 64;
constexpr std::int64_t kInner = 128;
constexpr std::int64_t kTokensPerRank = 128;

// Stands in for a checkpoint, from which tt::PackedTensor::load would take the same.
struct Pretrained {
  tt::Tensor floats(const tt::Shape& shape) {
    return tt::randn(shape, tt::Device::host(), tt::DType::kF32, generator) /
           std::sqrt(double(shape.back()));
  }

  tt::Generator generator{0};
  tt::nn::Parameter router{floats({kExperts, kHidden})};
  tt::PackedTensor gate = tt::PackedTensor::quantize_nf4(floats({kExperts, kInner, kHidden}));
  tt::PackedTensor up = tt::PackedTensor::quantize_nf4(floats({kExperts, kInner, kHidden}));
  tt::PackedTensor down = tt::PackedTensor::quantize_nf4(floats({kExperts, kHidden, kInner}));
};

// Only this rank's slices leave this machine.
sharding::Experts shard_experts(const Pretrained& model, const sharding::Mesh& mesh) {
  const auto ownership = sharding::Ownership::even(kExperts, kExpertRanks);
  const std::int64_t owner = mesh.experts.rank();
  const auto own = [&](const tt::PackedTensor& all) {
    return all.narrow(ownership.first(owner), ownership.count(owner));
  };
  sharding::Experts experts(ownership, owner, own(model.gate), own(model.up), own(model.down));
  experts.add_adapters({.rank = 8, .alpha = 16});
  return mesh.data.shard(experts);
}

void train(const Pretrained& model, const sharding::Mesh& mesh, const std::string& folder) {
  const tt::Device& device = mesh.all.device();
  const sharding::Experts experts = shard_experts(model, mesh);
  const tt::nn::Parameter router = mesh.all.shard(model.router);
  router.set_trainable(false);
  tt::nn::AdamW optimizer(experts.parameters(tt::nn::Selection::kAdapters),
                          {.learning_rate = 0.01});
  const sharding::CheckpointOptions adapters{tt::nn::Selection::kAdapters, &optimizer};
  std::error_code missing;
  if (!folder.empty() && !std::filesystem::is_empty(folder, missing) && !missing)
    sharding::load_checkpoint(folder, experts, mesh.all, adapters);

  // Stands in for this rank's share of a data set.
  tt::Generator data(mesh.all.rank() + 1);
  const tt::Tensor tokens = tt::randn({kTokensPerRank, kHidden}, device, tt::DType::kF32, data);
  const tt::Tensor targets = tt::tanh(tt::flip(tokens, 1));

  for (int step = 1; step <= kSteps; ++step) {
    const sharding::Routing routing =
        sharding::route(tt::linear(tokens, mesh.all.gather(router)), 2);
    const tt::Tensor error = sharding::mix(mesh, experts, tokens, routing) - targets;
    const tt::Tensor loss = tt::mean(error * error);
    // The ranks' gradients are summed, so this makes them a mean.
    optimizer.step((loss / mesh.all.world()).backward());
    if (mesh.all.rank() == 0)
      std::cout << "step " << step << ": loss " << loss.item<float>() << '\n';
  }
  if (!folder.empty()) sharding::save_checkpoint(folder, experts, mesh.all, adapters);
}

}  // namespace

int main(int argc, char** argv) {
  std::vector<std::string> links(argv + 1, argv + argc);
  std::string folder;
  if (const auto flag = std::ranges::find(links, "--adapters"); links.end() - flag >= 2) {
    folder = flag[1];
    links.erase(flag, flag + 2);
  }
  if (!links.empty() && links.size() != kDevices) {
    std::cerr << "usage: moe_finetune [--adapters FOLDER] [LINK LINK LINK LINK]\n";
    return 2;
  }
  try {
    std::vector<tt::LocalServer> servers;
    while (links.size() < kDevices)
      links.push_back(servers.emplace_back(tt::LocalServerOptions{{"--threads=1"}}).link());
    std::map<std::string, unsigned> taken;
    std::vector<tt::Device> devices;
    devices.reserve(kDevices);
    for (const std::string& link : links)
      devices.push_back(tt::Device::remote(link, {.index = taken[link]++, .own_session = true}));
    const Pretrained model;
    sharding::on_each_rank(sharding::meshes_for(devices, kExpertRanks),
                           [&](const sharding::Mesh& mesh) { train(model, mesh, folder); });
  } catch (const tt::Error& error) {
    std::cerr << "moe_finetune: " << error.what() << '\n';
    return 1;
  }
}
