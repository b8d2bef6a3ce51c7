// A sharded module's parameters are cut among the ranks of a group, and gathered only while in use.
//
//   std::vector<Context> contexts = contexts_for(devices);
//   on_each_rank(contexts, [&](const Context& context) {
//     const Net net = context.shard(whole);  // Its parameters are this rank's slices.
//     nn::AdamW optimizer(net.parameters());
//     Tensor x = batch_for(context.rank());
//     for (const Block& block : net.blocks) x = context.gather(block)(x);
//     optimizer.step(mean(x * x).backward());  // With the sum of all ranks' gradients.
//   });
//
// Each rank has a thread or a process of its own. All make the same calls in the same order, on
// tensors that require gradients on all of them or on none.
//
// A call that fails abandons its context, so the other ranks get ErrorKind::kPeer with the cause,
// and don't wait. The shards stay valid, for a new group of the same size.
#pragma once

#include "teletensor/collective.h"
#include "teletensor/nn.h"

namespace teletensor {

namespace detail {
class Ranks;
}

namespace sharding {

// One rank's place in a group. A handle, for one thread at a time.
class TELETENSOR_API Context {
 public:
  // Waits until the peer's group has formed. Ranks are in the order of the peers' ids.
  explicit Context(const collective::Peer& peer);

  std::int64_t rank() const;
  std::int64_t world() const;
  const Device& device() const;

  // This rank's slice of the flattened value, which is padded with zeros to `world` equal slices.
  // It keeps the id, and needs no other rank. The value may be on any device, and only the slice
  // moves. A parameter that has not changed gets the same shard again, so ties hold.
  nn::Parameter shard(const nn::Parameter& parameter) const;

  // The whole value, under the same id. Its gradient is summed over the ranks, and each keeps its
  // slice of that. Autodiff doesn't hold on to it: a backward pass gathers it again.
  nn::Parameter gather(const nn::Parameter& shard) const;
  // A frozen copy of the whole value, with no tie to the shard or the group.
  nn::Parameter gather_inference(const nn::Parameter& shard) const;

  // The same for all of a module's parameters, in a copy of it. The module must hold its parameters
  // and children by value, so that the copy has its own.
  template <std::derived_from<nn::Module> M>
  M shard(const M& module) const {
    return rebuilt(module, Step::kShard);
  }
  template <std::derived_from<nn::Module> M>
  M gather(const M& module) const {
    return rebuilt(module, Step::kGather);
  }
  template <std::derived_from<nn::Module> M>
  M gather_inference(const M& module) const {
    return rebuilt(module, Step::kGatherInference);
  }

  // For a rank that can't go on. It breaks the group, and the rest of its mesh.
  void abandon(const std::string& why) const;

  const std::shared_ptr<detail::Ranks>& state() const { return state_; }

 private:
  enum class Step : std::uint8_t { kShard, kGather, kGatherInference };

  template <class M>
  M rebuilt(const M& module, Step step) const {
    M copy = module;
    rebuild(module, copy, step);
    return copy;
  }
  void rebuild(const nn::Module& module, nn::Module& copy, Step step) const;

  std::shared_ptr<detail::Ranks> state_;
};

// One rank's place on two axes. Ranks that own different experts exchange tokens, and replicas of
// one owner share its weights.
struct TELETENSOR_API Mesh {
  // The peers are on one device, each in a group of its own.
  Mesh(const collective::Peer& among_all, const collective::Peer& among_replicas,
       const collective::Peer& among_owners);

  Context all;      // For what every rank uses, such as a router, and for checkpoints.
  Context data;     // The ranks that own the same experts.
  Context experts;  // One rank for each owner.
};

struct GroupSettings {
  // Only its strategies count. The rest follows from the devices.
  collective::CollectiveConfig collective;
  // How long a rank waits for the others.
  std::chrono::milliseconds timeout = std::chrono::minutes(10);
};

// These link devices of this process, and return an item for each.
TELETENSOR_API std::vector<Context> contexts_for(const std::vector<Device>& devices,
                                                 const GroupSettings& settings = {});
// Device i has the expert rank i % expert_ranks, and the data rank i / expert_ranks.
TELETENSOR_API std::vector<Mesh> meshes_for(const std::vector<Device>& devices,
                                            std::int64_t expert_ranks,
                                            const GroupSettings& settings = {});

// Runs the function for each rank, on a thread of its own, and waits for all. If one throws, its
// rank is abandoned, and this throws that first exception.
TELETENSOR_API void on_each_rank(const std::vector<Context>& contexts,
                                 const std::function<void(const Context&)>& function);
TELETENSOR_API void on_each_rank(const std::vector<Mesh>& meshes,
                                 const std::function<void(const Mesh&)>& function);

}  // namespace sharding
}  // namespace teletensor
