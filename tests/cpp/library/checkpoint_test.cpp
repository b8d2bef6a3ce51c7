#include <sys/resource.h>

#include <csignal>
#include <fstream>

#include "tests/cpp/library/variants.h"

namespace teletensor::testing {
namespace {

using namespace sharding;
using enum ErrorKind;
namespace fs = std::filesystem;

class Checkpoint : public ::testing::Test {
 protected:
  // Runs on each rank of a mesh, with its shards of the experts that the seed gives.
  static void with_experts(const std::string& variant, const Ownership& ownership,
                           std::int64_t replicas, std::uint64_t seed,
                           const std::function<void(const Mesh&, const Experts&)>& use) {
    on_each_rank(
        meshes_for(devices_in("ThreeServers", ownership.world() * replicas), ownership.world()),
        [&](const Mesh& mesh) {
          use(mesh, mesh.data.shard(experts_of(variant, ownership, mesh.experts.rank(), seed)));
        });
  }

  void save(const std::string& variant, std::uint64_t seed,
            const CheckpointOptions& options = {}) const {
    with_experts(variant, Ownership({0, 2, 5}), 2, seed,
                 [&](const Mesh& mesh, const Experts& experts) {
                   save_checkpoint(folder, experts, mesh.all, options);
                 });
  }

  static Experts unsharded(const std::string& variant, std::uint64_t seed) {
    return experts_of(variant, Ownership({0, 5}), 0, seed);
  }

  void expect_to_hold(const std::string& variant, std::uint64_t seed) const {
    const Experts loaded = unsharded(variant, 99);
    load_checkpoint(folder, loaded);
    expect_same_parameters(loaded, unsharded(variant, seed));
  }

  std::vector<fs::path> shards() const {
    std::vector<fs::path> found;
    for (const fs::directory_entry& entry : fs::directory_iterator(folder)) {
      if (entry.path().extension() != ".json") found.push_back(entry.path());
    }
    std::ranges::sort(found);
    return found;
  }

  // On every rank, and nothing changes on any.
  void expect_refusal(ErrorKind kind, std::string_view why,
                      const std::string& variant = "Dense") const {
    const Ownership ownership({0, 1, 5});
    with_experts(variant, ownership, 1, 7, [&](const Mesh& mesh, const Experts& experts) {
      expect_error(kind, why, [&] { load_checkpoint(folder, experts, mesh.all); });
      expect_same_parameters(mesh.data.gather(experts),
                             experts_of(variant, ownership, mesh.experts.rank(), 7));
    });
  }

  Scratch scratch;
  fs::path folder = scratch.path / "run 1" / "step";
};

TEST_F(Checkpoint, LoadsAtAnyWorldSizeAndOwnership) {
  for (const std::string& variant : variants()) {
    SCOPED_TRACE(variant);
    save(variant, 1);
    EXPECT_EQ(shards().size(), 4);
    expect_to_hold(variant, 1);
    for (const auto& [ownership, replicas] :
         {std::pair(Ownership({0, 5}), 3), std::pair(Ownership({0, 1, 1, 5}), 2)}) {
      with_experts(variant, ownership, replicas, 2, [&](const Mesh& mesh, const Experts& experts) {
        load_checkpoint(folder, experts, mesh.all);
        expect_same_parameters(
            experts, mesh.data.shard(experts_of(variant, ownership, mesh.experts.rank(), 1)));
      });
    }
  }
}

TEST(StoredCheckpoint, LoadsAtAnyWorldSizeOnOneServerAndInItsOwnLayoutOnSeveral) {
  const InStore place("run 1");
  const auto model = [](std::uint64_t seed) {
    manual_seed(seed);
    return nn::Linear(7, 5, Device::host());
  };
  const std::array versions = {model(1), model(2)};
  const nn::Linear blank = model(3);
  const auto on = [](const std::string& layout, std::size_t count, const auto& use) {
    on_each_rank(contexts_for(devices_in(layout, count)), use);
  };
  const auto save_both = [&](const Context& context) {
    for (const nn::Linear& version : versions)
      save_checkpoint(place, context.shard(version), context);
  };
  const auto expect_latest = [&](const Context& context) {
    const nn::Linear shard = context.shard(blank);
    load_checkpoint(place, shard, context);
    expect_same_parameters(shard, context.shard(versions[1]));
  };
  on("OneSession", 3, save_both);
  EXPECT_EQ(
      std::ranges::count_if(store::list(devices_in("OneSession", 1)[0]),
                            [](const auto& entry) { return entry.name.starts_with("run 1/"); }),
      3);
  on("OneSession", 2, expect_latest);

  on("ThreeServers", 3, save_both);
  on("ThreeServers", 3, expect_latest);
  on("ThreeServers", 2, [&](const Context& context) {
    EXPECT_THROW(load_checkpoint(place, context.shard(blank), context), Error);
  });
}

TEST_F(Checkpoint, AdaptersSaveAlone) {
  const CheckpointOptions adapters{nn::Selection::kAdapters};
  save("AwqLora", 1, adapters);
  for (const fs::path& shard : shards())
    EXPECT_EQ(load_safetensors(shard, Device::host()).size(), 6);
  const Experts loaded = unsharded("AwqLora", 2);
  load_checkpoint(folder, loaded, adapters);
  Experts expected = unsharded("AwqLora", 2);
  const Experts saved = unsharded("AwqLora", 1);
  for (const auto part : {&Experts::gate, &Experts::up, &Experts::down})
    (expected.*part).adapter = (saved.*part).adapter;
  expect_same_parameters(loaded, expected);
  expect_refusal(kValue, "it has only the adapters", "AwqLora");
  expect_error(kValue, "no parameter of the kind", [&] { save("Dense", 1, adapters); });
  save("AwqLora", 1);
  expect_error(kFile, "which 'adapters' would replace", [&] { save("AwqLora", 2, adapters); });
  expect_to_hold("AwqLora", 1);
}

TEST_F(Checkpoint, TrainingResumesAtAnotherWorldSize) {
  const auto train = [](const Context& context, const nn::Parameter& shard, nn::AdamW& optimizer) {
    const Tensor weight = context.gather(shard);
    optimizer.step((sum(sin(weight * 3)) / context.world()).backward());
  };
  manual_seed(0);
  const nn::Linear start(5, 3, Device::host());
  Floats expected;
  on_each_rank(contexts_for(devices_in("ThreeServers", 2)), [&](const Context& context) {
    const nn::Linear model = context.shard(start);
    nn::AdamW optimizer(model.parameters(), {.learning_rate = 0.3});
    for (int step = 0; step < 4; ++step) {
      if (step == 2) save_checkpoint(folder, model, context, {.optimizer = &optimizer});
      train(context, model.weight, optimizer);
    }
    const Floats found = values_of(context.gather(model.weight));
    if (context.rank() == 0) expected = found;
  });
  on_each_rank(contexts_for(devices_in("ThreeServers", 4)), [&](const Context& context) {
    const nn::Linear model = context.shard(nn::Linear(5, 3, Device::host()));
    nn::Sgd other(model.parameters());
    expect_error(kValue, "another kind of optimizer",
                 [&] { load_checkpoint(folder, model, context, {.optimizer = &other}); });
    nn::AdamW optimizer(model.parameters(), {.learning_rate = 0.3});
    load_checkpoint(folder, model, context, {.optimizer = &optimizer});
    for (int step = 2; step < 4; ++step) train(context, model.weight, optimizer);
    const Floats found = values_of(context.gather(model.weight));
    for (std::size_t i = 0; i < found.size(); ++i) EXPECT_NEAR(found[i], expected.at(i), 1e-5);
  });
}

TEST_F(Checkpoint, EachKindOfDamageHasItsOwnMessage) {
  expect_refusal(kFile, "there is no such folder");
  save("Dense", 2);
  const std::string stale = contents_of(shards()[1]);
  save("Lora", 1);
  expect_refusal(kValue, "the module has no 'down.lora_A'");
  save("Dense", 1);
  expect_refusal(kValue, "it has no 'gate.lora_A'", "Lora");
  expect_error(kValue, "as float32[5, 24, 8], but the module's is float32[4, 24, 8]",
               [&] { load_checkpoint(folder, experts_of("Dense", Ownership({0, 4}), 0)); });
  const fs::path shard = shards()[1];
  const auto replace = [](const fs::path& path, const std::string& bytes) {
    std::ofstream(path) << bytes;
  };
  const std::string own = contents_of(shard);
  replace(shard, own.substr(0, own.size() - 1));
  expect_refusal(kFormat, "it is truncated");
  replace(shard, stale);
  expect_refusal(kFormat, "holds the shard of another save or rank");
  replace(shard, contents_of(shards()[0]));
  expect_refusal(kFormat, "holds the shard of another save or rank");
  fs::remove(shard);
  expect_refusal(kFile, "the shard of rank 1, " + shard.filename().string() + ", is missing");
  replace(shard, own);

  const fs::path manifest = folder / "teletensor-checkpoint.json";
  replace(manifest, "\xef\xbb\xbf" + contents_of(manifest) + "\r\n");
  expect_to_hold("Dense", 1);
  replace(manifest, R"({"version": 2})");
  expect_refusal(kFormat, "version 2, which needs a newer teletensor");
  expect_error(kFormat, "version 2", [&] { save("Dense", 1); });
  replace(manifest, "{");
  expect_refusal(kFormat, "it is damaged");
  fs::remove(manifest);
  expect_refusal(kFile, "no save there has finished");
}

TEST_F(Checkpoint, OneThatLacksAnOwnerIsRefusedOnEveryRank) {
  const Ownership ownership({0, 2, 5});
  with_experts("Dense", ownership, 1, 1, [&](const Mesh& mesh, const Experts& experts) {
    if (mesh.experts.rank() == 0) save_checkpoint(folder, experts, mesh.data);
  });
  with_experts("Dense", ownership, 1, 2, [&](const Mesh& mesh, const Experts& experts) {
    expect_error(mesh.all.rank() == 1 ? kFormat : kRuntime,
                 "no shard has element 384 of 'gate.weight'",
                 [&] { load_checkpoint(folder, experts, mesh.all); });
    expect_same_parameters(mesh.data.gather(experts),
                           experts_of("Dense", ownership, mesh.experts.rank(), 2));
  });
}

TEST_F(Checkpoint, ASaveThatOneRankCannotFinishLeavesTheLastOneWhole) {
  save("Dense", 1);
  const std::vector<fs::path> before = shards();
  const Ownership ownership({0, 1, 5});
  const std::vector<Mesh> meshes = meshes_for(devices_in("ThreeServers", 2), 2);
  const auto save_to = [&](const Mesh& mesh, const fs::path& path) {
    save_checkpoint(path, experts_of("Dense", ownership, mesh.experts.rank(), 2), mesh.all);
  };
  // As on a full disk: rank 0's file is under the limit, and rank 1's is over it.
  rlimit usual{};
  getrlimit(RLIMIT_FSIZE, &usual);
  const rlimit small{6000, usual.rlim_max};
  const auto handler = std::signal(SIGXFSZ, SIG_IGN);
  setrlimit(RLIMIT_FSIZE, &small);
  on_each_rank(meshes, [&](const Mesh& mesh) {
    expect_error(mesh.all.rank() == 1 ? kFile : kRuntime, "too large",
                 [&] { save_to(mesh, folder); });
  });
  setrlimit(RLIMIT_FSIZE, &usual);
  std::ignore = std::signal(SIGXFSZ, handler);
  EXPECT_EQ(shards(), before);

  on_each_rank(meshes, [&](const Mesh& mesh) {
    expect_error(mesh.all.rank() == 0 ? kFile : kRuntime, "must name the same folder",
                 [&] { save_to(mesh, mesh.all.rank() == 0 ? folder : scratch.path); });
  });
  expect_to_hold("Dense", 1);

  // The group goes on, and the next save clears up.
  on_each_rank(meshes, [&](const Mesh& mesh) { save_to(mesh, folder); });
  expect_to_hold("Dense", 2);
  EXPECT_EQ(shards().size(), 2);
}

}  // namespace
}  // namespace teletensor::testing
