// These are parameters, modules and the usual layers. Their names, shapes and initial distributions
// are PyTorch's, so its checkpoints load.
//
//   struct Net : nn::Module {
//     explicit Net(const Device& device) : hidden(784, 64, device), out(64, 10, device) {}
//     void visit(nn::Visitor& visitor) const override { visitor("hidden", hidden)("out", out); }
//     Tensor operator()(const Tensor& x) const { return out(relu(hidden(x))); }
//     nn::Linear hidden, out;
//   };
//
// Any threads may run a module at once, but not while one moves, loads, freezes or updates it.
#pragma once

#include "teletensor/neural.h"
#include "teletensor/packed.h"
#include "teletensor/safetensors.h"

namespace teletensor::detail {
struct ModuleAccess;
}

namespace teletensor::nn {

// Unique in the process, and kept through moves, loads and updates.
enum class ParameterId : std::uint64_t {};

enum class Role : std::uint8_t {
  kWeight,
  kAdapter,
  kPacked,  // A part of a PackedParameter. It is never trained.
};

// What a shard is a slice of; see teletensor/sharding.h.
struct Slicing {
  Shape shape;
  std::int64_t rank = 0;
  std::int64_t world = 1;

  bool operator==(const Slicing&) const = default;
};

// A handle: its copies are one parameter, which is how weights are tied.
class TELETENSOR_API Parameter {
 public:
  // No parameter, like a layer's absent bias.
  Parameter();
  // It is trainable if it is a float tensor on a device that allows autodiff.
  explicit Parameter(const Tensor& value, Role role = Role::kWeight,
                     std::optional<Slicing> slicing = {});

  ParameterId id() const { return state_->id; }
  Role role() const { return state_->role; }
  // Of a shard, its flat slice.
  const Tensor& value() const { return state_->value; }
  // The value, to compute with. It throws for a shard.
  operator const Tensor&() const;
  // None unless it is a shard.
  const std::optional<Slicing>& slicing() const { return state_->slicing; }
  // Of the whole, also for a shard.
  const Shape& shape() const {
    const auto& part = slicing();
    return part ? part->shape : value().shape();
  }

  // The value becomes a new leaf, so gradients from before no longer apply to it.
  void set(const Tensor& value) const;
  void set_trainable(bool trainable) const;

 private:
  friend struct detail::ModuleAccess;

  struct State {
    ParameterId id{};
    Tensor value;
    Role role = Role::kWeight;
    std::optional<Slicing> slicing;
    bool trainable = true;
    // Kept for when it is frozen, or on a device that has no collectives.
    std::optional<ParameterId> mark;
    // What a shard has in common with the other ranks' shards of the same parameter.
    std::uint32_t shard_key = 0;
  };

  std::shared_ptr<State> state_;
};

// For a module that has only some rows of a parameter, such as one owner's experts: where those
// start on the first axis, and how many there are in all. Checkpoints go by it.
struct Rows {
  static constexpr std::int64_t kNowhere = -1;

  std::int64_t first = 0;
  std::int64_t total = 0;
};

struct NamedParameter {
  std::string name;
  Parameter parameter;
  std::optional<Rows> rows;
};

enum class Selection : std::uint8_t {
  kAll,
  kFloats,  // Adapters among them, but not the scales of packed weights.
  kPacked,
  kAdapters,
};

class Module;

// Collects a module's parameters under dotted names.
class TELETENSOR_API Visitor {
 public:
  // Rows hold for all that is within, unless that gives its own.
  Visitor& operator()(const std::string& name, const Parameter& parameter,
                      std::optional<Rows> rows = {});
  Visitor& operator()(const std::string& name, const Module& child, std::optional<Rows> rows = {});
  template <class Child>
  Visitor& operator()(const std::string& name, const std::vector<Child>& children) {
    for (std::size_t i = 0; i < children.size(); ++i)
      (*this)(name + "." + std::to_string(i), children[i]);
    return *this;
  }

  std::optional<Rows> rows() const { return rows_; }

 private:
  friend class Module;
  friend struct detail::ModuleAccess;

  std::function<void(const Module&)> on_child_;
  std::function<void(const Parameter&)> on_parameter_;
  std::optional<Rows> rows_;
  std::string prefix_;
  std::vector<NamedParameter> found_;
};

class TELETENSOR_API Module {
 public:
  virtual ~Module() = default;
  // Shows the visitor each parameter and child.
  virtual void visit(Visitor& visitor) const = 0;
  // Throws if its own parameters don't fit together. Sharding, gathering and checkpoints call it.
  virtual void validate() const {}

  // A tied parameter comes once, under its first name.
  std::vector<NamedParameter> named_parameters(Selection which = Selection::kAll) const;
  std::vector<Parameter> parameters(Selection which = Selection::kAll) const;
  // It throws for shards, which have checkpoints of their own.
  TensorsByName state() const;

  // These change all the parameters or, if they throw, none.
  void to_device(const Device& device) const;
  // Copies the values, converted to each parameter's device and dtype. A missing name or a wrong
  // shape is an error, and so is an extra name unless `allow_extra`.
  void load_state(const TensorsByName& state, bool allow_extra = false) const;
  void set_trainable(bool trainable) const;

  void save(const std::filesystem::path& path) const { save_safetensors(path, state()); }
  void load(const std::filesystem::path& path) const {
    load_state(load_safetensors(path, Device::host()));
  }
};

// A packed weight within a module. Its parts move, save and shard as any parameters do.
struct TELETENSOR_API PackedParameter : Module {
  explicit PackedParameter(const PackedTensor& value);
  void visit(Visitor& visitor) const override;
  PackedTensor value() const { return {layout, {codes, scales, zeros}}; }

  PackedLayout layout;
  Parameter codes, scales, zeros;
};

struct TELETENSOR_API Linear : Module {
  Linear(std::int64_t inputs, std::int64_t outputs, const Device& device, bool with_bias = true);
  void visit(Visitor& visitor) const override { visitor("weight", weight)("bias", bias); }
  Tensor operator()(const Tensor& x) const { return linear(x, weight, bias); }

  Parameter weight, bias;
};

// The kernel has a size for each of the one to three spatial axes.
struct TELETENSOR_API Conv : Module {
  Conv(std::int64_t inputs, std::int64_t outputs, const Shape& kernel, const Device& device,
       ConvOptions settings = {}, bool with_bias = true);
  void visit(Visitor& visitor) const override { visitor("weight", weight)("bias", bias); }
  Tensor operator()(const Tensor& x) const { return conv(x, weight, bias, options); }

  ConvOptions options;
  Parameter weight, bias;
};

struct TELETENSOR_API Embedding : Module {
  Embedding(std::int64_t entries, std::int64_t width, const Device& device);
  void visit(Visitor& visitor) const override { visitor("weight", weight); }
  Tensor operator()(const Tensor& indices) const;

  Parameter weight;
};

struct TELETENSOR_API LayerNorm : Module {
  LayerNorm(std::int64_t width, const Device& device, double small = 1e-5)
      : weight(ones({width}, device)), bias(zeros({width}, device)), epsilon(small) {}
  void visit(Visitor& visitor) const override { visitor("weight", weight)("bias", bias); }
  Tensor operator()(const Tensor& x) const { return layer_norm(x, weight, bias, epsilon); }

  Parameter weight, bias;
  double epsilon;
};

struct TELETENSOR_API RmsNorm : Module {
  RmsNorm(std::int64_t width, const Device& device, double small = 1e-6)
      : weight(ones({width}, device)), epsilon(small) {}
  void visit(Visitor& visitor) const override { visitor("weight", weight); }
  Tensor operator()(const Tensor& x) const { return rms_norm(x, weight, epsilon); }

  Parameter weight;
  double epsilon;
};

// The keys and values that one attention layer has seen, for decoding. It is for inference: use it
// under NoGrad, or with frozen weights.
class TELETENSOR_API KvCache {
 public:
  std::int64_t length() const { return length_; }

  // Adds the keys and values of [..., positions, depth], and lets each of those positions' queries
  // attend to everything up to its own.
  Tensor attend(const Tensor& queries, const Tensor& keys, const Tensor& values);

 private:
  Tensor keys_, values_;  // With room to grow.
  std::int64_t length_ = 0;
};

// Multi-head attention on [batch, positions, width].
struct TELETENSOR_API MultiHeadAttention : Module {
  MultiHeadAttention(std::int64_t width, std::int64_t head_count, const Device& device);
  void visit(Visitor& visitor) const override {
    visitor("in_proj_weight", in_weight)("in_proj_bias", in_bias)("out_proj", out);
  }

  Tensor operator()(const Tensor& x, const AttentionOptions& options = {}) const;
  // Causal, over the cache and then x.
  Tensor operator()(const Tensor& x, KvCache& cache) const;
  // Queries from x; keys and values from the memory.
  Tensor cross(const Tensor& x, const Tensor& memory, const AttentionOptions& options = {}) const;

  std::int64_t heads;
  Parameter in_weight, in_bias;  // For queries, keys and values, stacked.
  Linear out;
};

struct CrossEntropyOptions {
  std::int64_t ignore_index = -100;
  double label_smoothing = 0;
};

// The mean loss of logits of [..., classes] against integer targets of [...].
TELETENSOR_API Tensor cross_entropy(const Tensor& logits, const Tensor& targets,
                                    const CrossEntropyOptions& options = {});

}  // namespace teletensor::nn
