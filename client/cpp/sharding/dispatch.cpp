// Tokens on their way to their experts, and back.

#include <numeric>

#include "client/cpp/ops/checks.h"
#include "client/cpp/sharding/ranks.h"
#include "teletensor/experts.h"

namespace teletensor::sharding {

using namespace detail;

namespace {

// Blocks of rows, as a table.
struct Blocks {
  Blocks transposed() const {
    Blocks other{width, height, Shape(rows.size())};
    for (std::size_t i = 0; i < rows.size(); ++i)
      other.rows[(i % width * height) + (i / width)] = rows[i];
    return other;
  }

  // The rows of each of the table's lines.
  Shape totals() const {
    Shape sums(height);
    for (std::size_t i = 0; i < rows.size(); ++i) sums[i / width] += rows[i];
    return sums;
  }

  // x has the blocks line by line, and the result has them column by column.
  Tensor by_columns(const Tensor& x) const {
    if (height <= 1 || width <= 1 || x.size(0) == 0) return x;
    Shape ends(rows.size());
    std::partial_sum(rows.begin(), rows.end(), ends.begin());
    Tensors parts;
    for (std::size_t column = 0; column < width; ++column) {
      for (std::size_t i = column; i < rows.size(); i += width) {
        if (rows[i] > 0) parts.push_back(x[Slice(ends[i] - rows[i], ends[i])]);
      }
    }
    return concatenate(parts);
  }

  std::size_t height, width;
  Shape rows;
};

void check_dispatch(const Context& owners, const Ownership& ownership, const Tensor& tokens,
                    const Routing& routing) {
  constexpr std::string_view kOp = "Dispatch";
  require(ownership.world() == owners.world(), kOp, "the ownership ", Listed{ownership.prefix()},
          " is for ", ownership.world(), " ranks, but the context has ", owners.world());
  require_floats(kOp, tokens);
  require(tokens.rank() == 2, kOp, Described{tokens}, " is not [tokens, H]; flatten it");
  require(routing.experts.rank() == 2 && routing.experts.size(0) == tokens.size(0) &&
              routing.experts.size(1) > 0 && routing.weights.shape() == routing.experts.shape(),
          kOp, "the routing has experts of ", Described{routing.experts}, " and weights of ",
          Described{routing.weights}, ", but both must be [", tokens.size(0), ", k]");
  for (const Tensor& tensor : {tokens, routing.experts, routing.weights}) {
    require(tensor.device() == owners.device(), kOp, Described{tensor}, " is on ", tensor.device(),
            ", but this rank's device is ", owners.device());
  }
}

// How many rows each rank has for each expert, as [world][experts]. The ranks also compare what
// would otherwise put their later calls out of step.
Shape exchange_counts(Ranks& ranks, const Ownership& ownership, const Tensor& choices,
                      bool needs_gradient) {
  const Device& device = ranks.peer().device();
  const Tensor counts = scatter(zeros({ownership.experts()}, device, DType::kI64), 0, choices,
                                ones_like(choices), Combine::kAdd);
  Shape claims = ownership.prefix();
  claims.push_back(needs_gradient ? 1 : 0);
  const Shape all = all_gather(ranks.peer(), concatenate({Tensor::from(claims, device), counts}),
                               ranks.next_call_options({}))
                        .wait()
                        .to_vector<std::int64_t>();
  Shape table;
  const auto length = std::ssize(claims) + ownership.experts();
  for (std::int64_t rank = 0; rank < ranks.world(); ++rank) {
    const Sizes theirs = Sizes(all).subspan(rank * length, length);
    const Sizes prefix = theirs.first(claims.size() - 1);
    require(std::ranges::equal(prefix, ownership.prefix()), "Dispatch", "rank ", rank,
            " has the ownership ", Listed{prefix}, ", but rank ", ranks.rank(), " has ",
            Listed{ownership.prefix()});
    require(theirs[prefix.size()] == claims.back(), "Dispatch", "the tokens of rank ",
            needs_gradient ? ranks.rank() : rank, " require a gradient, but not those of rank ",
            needs_gradient ? rank : ranks.rank(),
            "; call require_grad on those too, even if there are none");
    table.insert(table.end(), theirs.end() - ownership.experts(), theirs.end());
  }
  return table;
}

}  // namespace

struct Dispatch::Traffic {
  // From rows in the order of their experts, to this rank's experts' rows from everyone.
  Tensor out(const Tensor& x, CallOptions call_options) const {
    if (ranks->world() == 1) return x;
    return arriving.by_columns(
        all_to_all(ranks->peer(), x, leaving, arriving.totals(), call_options).wait());
  }

  Tensor back(const Tensor& x, CallOptions call_options) const {
    if (ranks->world() == 1) return x;
    const Tensor by_rank = arriving.transposed().by_columns(x);
    return all_to_all(ranks->peer(), by_rank, arriving.totals(), leaving, call_options).wait();
  }

  // The gradient of each way is the other.
  using Way = Tensor (Traffic::*)(const Tensor&, CallOptions) const;
  static Tensor send(const std::shared_ptr<const Traffic>& traffic, const Tensor& x, Way way,
                     Way reverse) {
    const CallOptions call_options =
        traffic->ranks->next_call_options(Shape{is_recorded(x) ? 1 : 0});
    const Tensor moved = ((*traffic).*way)(x.detach(), call_options).with_context(x.context());
    return follow("all_to_all", x, moved, [=](const Tensor& gradient) {
      return traffic->ranks->guarded([&] { return ((*traffic).*reverse)(gradient, call_options); });
    });
  }

  std::shared_ptr<Ranks> ranks;
  Shape leaving;    // For each rank.
  Blocks arriving;  // From each rank, for each of this one's experts.
};

Routing route(const Tensor& logits, std::int64_t k, bool normalize) {
  require_floats("route", logits);
  require(logits.rank() == 2, "route", Described{logits}, " is not [tokens, experts]");
  require(k > 0 && k <= logits.size(1), "route", "it can't choose ", k, " of ", logits.size(1),
          " experts");
  const auto [shares, experts] = topk(softmax(widened(logits), 1), k, 1);
  return {experts, normalize ? shares / sum(shares, 1, true) : shares};
}

Dispatch::Dispatch(Context owners, const Ownership& ownership, const Tensor& tokens,
                   const Routing& routing)
    : owners_(std::move(owners)), weights_(routing.weights) {
  Ranks& ranks = *owners_.state();
  ranks.guarded([&] {
    check_dispatch(owners_, ownership, tokens, routing);
    const Tensor choices = as_indices("Dispatch", routing.experts).flatten();
    const Shape table = exchange_counts(ranks, ownership, choices, is_recorded(tokens));
    const auto counts_of = [&](std::int64_t from, std::int64_t to) {
      return Sizes(table).subspan((from * ownership.experts()) + ownership.first(to),
                                  ownership.count(to));
    };
    Traffic traffic{owners_.state(),
                    {},
                    {std::size_t(ranks.world()), std::size_t(ownership.count(ranks.rank()))}};
    for (std::int64_t other = 0; other < ranks.world(); ++other) {
      const Sizes going = counts_of(ranks.rank(), other);
      traffic.leaving.push_back(std::reduce(going.begin(), going.end()));
      std::ranges::copy(counts_of(other, ranks.rank()), std::back_inserter(traffic.arriving.rows));
    }
    counts_ = traffic.arriving.transposed().totals();
    traffic_ = std::make_shared<Traffic>(std::move(traffic));
    order_ = argsort(choices);
    rows_ = Traffic::send(traffic_, select(tokens, 0, floor_divide(order_, weights_.size(1))),
                          &Traffic::out, &Traffic::back);
  });
}

Tensor Dispatch::combine(const Tensor& results) const {
  return owners_.state()->guarded([&] {
    require_floats("combine", results);
    require(results.rank() == 2 && results.size(0) == rows_.size(0), "combine", Described{results},
            " is not a result for each of the ", rows_.size(0), " rows that came");
    require(results.device() == owners_.device(), "combine", "the results are on ",
            results.device(), ", but this rank's device is ", owners_.device());
    const Tensor returned = Traffic::send(traffic_, results, &Traffic::back, &Traffic::out);
    const Tensor places = scatter(order_, 0, order_, arange(order_.numel(), order_.device()));
    const Tensor by_token = select(returned, 0, places.reshape(weights_.shape()));
    return sum(widened(by_token) * weights_.unsqueeze(2), 1).astype(results.dtype());
  });
}

Tensor mix(const Mesh& mesh, const Experts& experts, const Tensor& tokens, const Routing& routing) {
  return mesh.all.state()->guarded([&] {
    experts.validate();
    require(experts.rank == mesh.experts.rank(), "mix", "these are the experts of rank ",
            experts.rank, ", but this is expert rank ", mesh.experts.rank());
    const bool unsharded = mesh.data.world() == 1 && !experts.parameters().front().slicing();
    const Dispatch dispatch(mesh.experts, experts.ownership, tokens, routing);
    // The gathered weights are gone before the results leave.
    const Tensor results =
        (unsharded ? experts : mesh.data.gather(experts))(dispatch.rows(), dispatch.counts());
    return dispatch.combine(results);
  });
}

}  // namespace teletensor::sharding
