// An op takes part in autodiff through `record`, which runs it and keeps what its gradient will
// need.
#pragma once

#include <mutex>

#include "client/cpp/state.h"
#include "shared/ops/core/op.h"

namespace teletensor::detail {

using Tensors = std::vector<Tensor>;

// What an op's gradient is computed from. The values that the op didn't ask for are undefined.
struct Saved {
  // Whether input `i` needs a gradient.
  bool wants(std::size_t i) const { return (*shapes)[i].has_value(); }
  // Of an input that does.
  const Shape& shape(std::size_t i = 0) const {
    return (*shapes)[i].value();  // NOLINT(*-optional-access): it throws
  }

  const Tensor& x() const { return inputs[0]; }
  const Tensor& a() const { return inputs[0]; }
  const Tensor& b() const { return inputs[1]; }
  const Tensor& y() const { return output; }
  // A tensor for an input that may be a number.
  Tensor spread(const Tensor& input) const;

  Tensor grad;
  Tensors inputs;
  Tensor output;
  const std::vector<std::optional<Shape>>* shapes = nullptr;
};

using Forward = std::function<Tensor(const Tensors&)>;
// Returns a gradient for each input that wants one. It may be in a shape that the input was
// broadcast to.
using Backward = std::function<Tensors(const Saved&)>;

// Whether redoing an op costs about as little as reading its result from memory.
enum class Cost : std::uint8_t { kCheap, kCostly };

// Returns `forward(inputs)`, which runs unrecorded. If that is a float tensor and an input requires
// a gradient, both functions are kept for later, so they must own what they capture. Inputs may be
// undefined, or numbers.
Tensor record(std::string_view op, Cost cost, unsigned uses, const Tensors& inputs, Forward forward,
              Backward backward);

// Makes `output` a result of `input`, for an op that has run and must never run again, such as a
// collective. `backward` takes the output's gradient to the input's.
Tensor follow(std::string_view op, const Tensor& input, const Tensor& output,
              std::function<Tensor(const Tensor&)> backward);

// Whether `record` would follow a result of this tensor now.
bool is_recorded(const Tensor& tensor);

// How to get a storage's bytes again. The views of it that one graph has saved share one fetch,
// which lasts until the last of them has been used.
struct Source {
  struct Fetch {
    std::function<Tensor()> run;
    std::mutex mutex;
    std::shared_ptr<Storage> storage;
  };

  explicit Source(std::function<Tensor()> how) : run(std::move(how)) {}

  std::shared_ptr<Fetch> next_fetch();

  const std::function<Tensor()> run;
  std::mutex mutex;
  std::weak_ptr<Fetch> wanted;
};

// A value that a backward pass will need: the tensor itself, or how to make it again.
class SavedTensor {
 public:
  SavedTensor() = default;
  explicit SavedTensor(const Tensor& tensor);

  Tensor recall(std::string_view op) const;
  // How many ops that would run.
  int cost() const;

 private:
  Tensor kept_;
  std::uint64_t version_ = 0;
  std::shared_ptr<const Recipe> recipe_;
  std::shared_ptr<Source::Fetch> fetch_;  // With it, `kept_` lacks its storage.
};

struct Recipe {
  Forward forward;
  std::vector<SavedTensor> inputs;
  int cost;
  std::uint64_t version;  // Of the result's storage. A change in place outdates the recipe.
};

// What a node's gradient needs from other replicas, before its rule can run.
class Prerequisite {
 public:
  virtual ~Prerequisite() = default;

  virtual bool is_met() = 0;
  // Whether this very thread drives a replica that is missing, so that waiting could not help.
  virtual bool is_up_to_this_thread() = 0;
  // Throws if it can't be met in time.
  virtual void wait() = 0;
};

// Makes a leaf's gradient distributed.
struct Mark {
  std::uint64_t parameter = 0;
  std::weak_ptr<DeviceState> device;
};

// An op in the graph, or a leaf.
struct Node {
  struct Rule {
    Backward backward;
    std::vector<SavedTensor> inputs;
    SavedTensor output;
    std::vector<std::optional<Shape>> shapes;
  };

  Node();
  ~Node();

  bool is_leaf() const { return sources.empty(); }

  const std::uint64_t sequence;  // Greater than that of any source.
  std::string_view op;
  std::vector<std::shared_ptr<Node>> sources;  // By input; null for one that needs no gradient.
  std::shared_ptr<Prerequisite> prerequisite;
  std::mutex mutex;  // For what follows.
  std::optional<Mark> mark;
  std::shared_ptr<const Rule> rule;  // Null once a backward pass has used it up.
};

}  // namespace teletensor::detail
