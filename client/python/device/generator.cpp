#include "client/python/device/generator.h"

#include <ATen/EmptyTensor.h>

#include <array>
#include <cstring>

#include "client/python/device/capturing.h"
#include "shared/base/split_mix.h"

namespace teletensor::device {
namespace {

thread_local std::uint64_t own_draws = 0;

class RemoteGenerator final : public c10::GeneratorImpl {
 public:
  explicit RemoteGenerator(c10::DeviceIndex index)
      : GeneratorImpl({kRemote, index}, c10::DispatchKeySet(c10::DispatchKey::PrivateUse1)) {}

  std::uint64_t skip(std::uint64_t draws) {
    const std::uint64_t before = std::exchange(state_.draws, state_.draws + draws);
    return split_mix(state_.seed) + (before * kSplitMixIncrement);
  }

  void set_current_seed(std::uint64_t seed) override { state_ = {.seed = seed}; }
  std::uint64_t current_seed() const override { return state_.seed; }
  void set_offset(std::uint64_t offset) override { state_.draws = offset; }
  std::uint64_t get_offset() const override { return state_.draws; }

  std::uint64_t seed() override {
    set_current_seed(c10::detail::getNonDeterministicRandom());
    return state_.seed;
  }

  void set_state(const c10::TensorImpl& bytes) override {
    at::detail::check_rng_state(bytes);
    TORCH_CHECK(bytes.numel() == sizeof state_,
                "this is not the state of a remote generator; get one from get_state()");
    std::memcpy(&state_, bytes.data(), sizeof state_);
    state_.draws =
        (state_.draws & ~(kLowBits << kHighPlace)) | ((state_.draws >> kHighPlace) & kLowBits);
  }

  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    const at::TensorBase bytes = at::detail::empty_cpu({sizeof state_}, at::kByte);
    const State saved{state_.seed,
                      (state_.draws & ~kLowBits) | ((state_.draws & kLowBits) << kHighPlace)};
    std::memcpy(bytes.mutable_data_ptr(), &saved, sizeof saved);
    return bytes.getIntrusivePtr();
  }

 private:
  // CUDA refuses an offset that is not a multiple of 4, so a saved state has those bits elsewhere.
  static constexpr std::uint64_t kLowBits = 3;
  static constexpr int kHighPlace = 60;

  // Laid out as CUDA's seed and offset, which DTensor edits so that each shard draws its own
  // numbers.
  // Users keep it in their checkpoints, so another version of it would need another size.
  struct State {
    std::uint64_t seed = c10::default_rng_seed_val;
    std::uint64_t draws = 0;
  };

  GeneratorImpl* clone_impl() const override {
    auto* const copy = new RemoteGenerator(device().index());
    copy->state_ = state_;
    return copy;
  }

  State state_;
};

const std::vector<at::Generator>& default_generators() {
  static const auto* const shared = [] {
    auto* generators = new std::vector<at::Generator>;
    for (c10::DeviceIndex i = 0; i < std::numeric_limits<c10::DeviceIndex>::max(); ++i) {
      generators->push_back(new_generator(i));
    }
    return generators;
  }();
  return *shared;
}

}  // namespace

at::Generator new_generator(c10::DeviceIndex index) {
  return at::make_generator<RemoteGenerator>(index < 0 ? current_device() : index);
}

const at::Generator& default_generator(c10::DeviceIndex index) {
  return default_generators().at(index < 0 ? current_device() : index);
}

void seed_all(std::uint64_t seed) {
  for (at::Generator generator : default_generators()) {
    const std::scoped_lock lock(generator.mutex());
    generator.set_current_seed(seed);
  }
}

std::uint64_t skip(const at::Generator& generator, std::uint64_t draws) {
  TORCH_CHECK(generator.device().type() == kRemote,
              "Expected a 'remote' device type for generator but found '",
              generator.device().type(), "'; make one with torch.Generator(device)");
  auto* const remote = generator.get<RemoteGenerator>();
  const std::scoped_lock lock(remote->mutex_);
  own_draws += draws;
  return remote->skip(draws);
}

std::uint64_t next_seed(const at::Generator& generator) {
  if (Capturing* const capturing = Capturing::current()) return capturing->next_seed(generator);
  return split_mix(skip(generator, 1) + kSplitMixIncrement);
}

std::uint64_t draws_of_this_thread() { return own_draws; }

}  // namespace teletensor::device
