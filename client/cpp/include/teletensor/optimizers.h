// The optimizers have PyTorch's arithmetic and defaults. They update parameters in place, skip
// those that have no gradient, and keep their state in float32 or wider. One thread at a time.
#pragma once

#include <atomic>

#include "teletensor/autodiff.h"
#include "teletensor/nn.h"

namespace teletensor::nn {

class TELETENSOR_API Optimizer {
 public:
  virtual ~Optimizer() = default;

  void step(const autodiff::Gradients& gradients);

  // What it keeps for one parameter. For a shard that is the size of the slice.
  struct State {
    std::vector<Tensor> moments;  // None before the first step, and then `moments()` of them.
    std::int64_t steps = 0;
  };

  std::size_t moments() const { return moments_; }
  bool has(const Parameter& parameter) const { return places_.contains(parameter.id()); }
  // The tensors are its own, which each step changes.
  State state(const Parameter& parameter) const;
  void set_state(const Parameter& parameter, State state);

 protected:
  struct Slot : State {
    Parameter parameter;
    // How many of those steps a server has skipped, after an op that failed.
    std::shared_ptr<std::atomic<std::int64_t>> skipped =
        std::make_shared<std::atomic<std::int64_t>>();
  };

  Optimizer(const std::vector<Parameter>& parameters, std::size_t moments);

  // Checks the options, which may have changed since the last step.
  virtual void validate() const = 0;
  // Updates the slot's moments in place, and returns the parameter's new value.
  virtual Tensor update(const Tensor& value, Tensor gradient, const Slot& slot) const = 0;

 private:
  std::size_t place_of(const Parameter& parameter) const;

  std::vector<Slot> slots_;
  std::map<ParameterId, std::size_t> places_;
  std::size_t moments_;
};

struct SgdOptions {
  double learning_rate = 1e-3;
  double momentum = 0;
  double weight_decay = 0;
  bool nesterov = false;
};

class TELETENSOR_API Sgd final : public Optimizer {
 public:
  explicit Sgd(const std::vector<Parameter>& parameters, const SgdOptions& settings = {});

  SgdOptions options;  // Change the learning rate here.

 private:
  void validate() const override;
  Tensor update(const Tensor& value, Tensor gradient, const Slot& slot) const override;

  bool has_momentum_;
};

struct AdamWOptions {
  double learning_rate = 1e-3;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double epsilon = 1e-8;
  double weight_decay = 1e-2;
};

class TELETENSOR_API AdamW final : public Optimizer {
 public:
  explicit AdamW(const std::vector<Parameter>& parameters, const AdamWOptions& settings = {});

  AdamWOptions options;  // Change the learning rate here.

 private:
  void validate() const override;
  Tensor update(const Tensor& value, Tensor gradient, const Slot& slot) const override;
};

}  // namespace teletensor::nn
