// A Plan is what the PyTorch device has worked out about one signature.
#pragma once

#include "client/connection/plan_cache.h"
#include "client/connection/stream.h"

namespace teletensor::device {

struct Plan {
  enum class Route : std::uint8_t {
    kRun,  // The outputs are known.
    kAsk,  // They depend on the data, or the op is expected to fail.
  };

  Route route = Route::kRun;
  client::EncodedSignature signature;
  Outputs outputs;
  std::int64_t output_bytes = 0;
  std::vector<std::size_t> list_lengths;  // Of each list that the op returns.
  // `out` tensors to resize first, by their position among the tensors that the op writes.
  std::vector<std::pair<std::size_t, Layout>> resizes;
};

using PlanCache = client::PlanCache<Plan>;

}  // namespace teletensor::device
