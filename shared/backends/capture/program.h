// A Program is what a Capture device records: numbered storages, and the ops that read and make
// them.
#pragma once

#include <memory>

#include "shared/backends/backend.h"

namespace teletensor::capture {

// Inputs come first, then initial values, then each step's outputs in turn.
using Slot = std::size_t;

// A tensor in a storage. An empty one has no slot.
struct Place {
  std::optional<Slot> slot;
  std::uint64_t offset = 0;
};

struct Step {
  std::shared_ptr<const Signature> signature;  // It declares its outputs.
  std::vector<std::variant<Place, std::int64_t, double>> operands;
  std::uint64_t seed = 0;
};

struct Output {
  Layout layout;
  Place place;
};

struct Program {
  // Throws unless every op is valid and every view lies in a storage that exists by then.
  void check() const;
  std::string to_string() const;

  std::vector<Layout> inputs;  // Contiguous.
  std::vector<std::shared_ptr<const std::string>> constants;
  std::vector<Step> steps;
  std::vector<Output> outputs;
};

// Calls `visit(argument, place)` for each of the step's tensors that has elements.
template <class AStep, class Visit>
void each_tensor(AStep& step, const Visit& visit) {
  const std::vector<const Argument*> arguments = step.signature->operand_arguments();
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    if (auto* const place = std::get_if<Place>(&step.operands[i]); place && place->slot)
      visit(*arguments[i], *place->slot);
  }
}

}  // namespace teletensor::capture
