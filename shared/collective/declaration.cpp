#include "shared/collective/declaration.h"

#include <limits>
#include <set>

#include "shared/collective/arithmetic.h"
#include "shared/ops/bytes.h"
#include "shared/tensor/shape.h"

namespace teletensor::collective {
namespace {

using enum Operation;

constexpr std::size_t kMaxFailureChars = 4096;
constexpr std::size_t kMaxIdentityBytes = 64;
constexpr std::uint64_t kBeyondU32 = std::uint64_t{1} << 32;

void put_counts(ByteWriter& out, const Shape& counts) {
  out.put_uint(counts.size());
  for (const std::int64_t count : counts) out.put_uint(count);
}

Shape get_counts(ByteReader& in, std::size_t longest) {
  Shape counts(in.get_below(longest + 1, "a list's length"));
  for (std::int64_t& count : counts)
    count = in.get_below(std::numeric_limits<std::int64_t>::max(), "a size");
  return counts;
}

template <class Enum>
Enum get_enum(ByteReader& in, Enum last) {
  return Enum(in.get_below(std::uint64_t(last) + 1, "a declared kind"));
}

// How many inputs and outputs a peer passes.
std::pair<std::size_t, std::size_t> arity(const Declaration& d, Rank rank, Rank peers) {
  const bool root = d.root == rank;
  switch (d.operation) {
    case kAllReduce:
      return {1, 1};
    case kReduce:
      return {1, root};
    case kBroadcast:
      return {!d.inputs.empty(), d.inputs.empty()};
    case kAllGather:
      return {1, peers};
    case kReduceScatter:
      return {peers, 1};
    case kGather:
      return {1, root ? peers : 0};
    case kScatter:
      return {root ? peers : 0, 1};
    case kAllToAll:
      return {peers, peers};
    case kSend:
      return {1, 0};
    case kReceive:
      return {0, 1};
    default:
      return {0, 0};
  }
}

// Compares the declarations of one call.
class Comparison {
 public:
  Comparison(std::span<const Declared> all, const Roster& roster) : all_(all), roster_(roster) {}

  // Throws unless the peers that `applies` picks have the same value. Returns the first of them.
  template <class Value, class Applies>
  const Declaration& require_same(ErrorKind kind, std::string_view what, const Value& value,
                                  const Applies& applies) const {
    const Declared* first = nullptr;
    for (const Declared& peer : all_) {
      if (!applies(*peer.declaration)) continue;
      if (first == nullptr) first = &peer;
      if (value(*peer.declaration) == value(*first->declaration)) continue;
      throw Error(kind, "the peers disagree on the ", what, ": ", roster_.name(first->rank),
                  " has ", value(*first->declaration), ", but ", roster_.name(peer.rank), " has ",
                  value(*peer.declaration), "; all must make the same calls in the same order");
    }
    return *(first != nullptr ? first : all_.data())->declaration;
  }

  template <class Value>
  void require_same(std::string_view what, const Value& value) const {
    require_same(ErrorKind::kValue, what, value, [](const Declaration&) { return true; });
  }

  Rank only_source() const {
    std::vector<std::string> names;
    Rank source = kNoRank;
    for (const auto& [rank, declaration] : all_) {
      if (!declaration->inputs.empty()) names.push_back(roster_.name(source = rank));
    }
    if (names.size() == 1) return source;
    if (names.empty())
      throw Error(ErrorKind::kValue, "there is no source; exactly one peer must pass a tensor");
    throw Error(ErrorKind::kValue, "there is more than one source: ", enumerate(names),
                " each passed a tensor; exactly one peer must");
  }

  // The items that come to `to` from each peer that sends it any. Throws unless it expects those.
  Shape flow_into(const Declared& to, Rank root) const {
    const Declaration& taker = *to.declaration;
    const bool reduced = taker.reduces();
    const bool entire = reduced && taker.operation != kReduceScatter;
    // All pass on each other's sums, so each must have as much as the first.
    const Shape& expected = entire ? taker.inputs : taker.outputs;
    const bool from_root = taker.operation == kBroadcast || taker.operation == kScatter;
    Shape arriving;
    if (expected.empty() && !taker.discovers_outputs) return arriving;
    for (const auto& [rank, giver] : entire      ? all_.first(1)
                                     : from_root ? all_.subspan(root, 1)
                                                 : all_) {
      if (giver->inputs.empty()) continue;
      const std::int64_t count = giver->inputs[giver->inputs.size() == 1 ? 0 : to.rank];
      const std::size_t place = reduced ? 0 : arriving.size();
      arriving.push_back(count);
      if (taker.discovers_outputs || count == expected[place]) continue;
      throw Error(ErrorKind::kValue, "the peers disagree on a length: ", roster_.name(rank),
                  " sends ", count, taker.shape.empty() ? " elements" : " rows", ", but ",
                  roster_.name(to.rank), " expects ", expected[place]);
    }
    return arriving;
  }

 private:
  std::span<const Declared> all_;
  const Roster& roster_;
};

// Compares as a shape, and prints as one.
struct Sized {
  const Shape& sizes;
  bool operator==(const Sized& other) const { return sizes == other.sizes; }
};
std::ostream& operator<<(std::ostream& out, const Sized& shape) {
  return out << format_list(shape.sizes);
}

Declaration complete(std::span<const Declared> all, const Declared& own, const Roster& roster) {
  const Comparison compare(all, roster);
  Declaration agreed = *own.declaration;
  const Rank source = agreed.operation == kBroadcast ? compare.only_source() : agreed.root;
  if (!agreed.is_pairwise()) {
    compare.require_same("reduction", [](const Declaration& d) { return d.reduction; });
    compare.require_same("local strategy", [](const Declaration& d) { return d.local; });
    compare.require_same("global strategy", [](const Declaration& d) { return d.global; });
    compare.require_same("root", [&](const Declaration& d) {
      return d.root == kNoRank ? "none" : std::to_string(std::uint32_t(roster.entries[d.root].id));
    });
  }
  const auto typed = [](const Declaration& d) { return !d.discovers_outputs || !d.inputs.empty(); };
  const auto dtype = [](const Declaration& d) { return d.dtype; };
  const auto shape = [](const Declaration& d) { return Sized{d.shape}; };
  agreed.dtype = compare.require_same(ErrorKind::kType, "dtype", dtype, typed).dtype;
  agreed.shape = compare.require_same(ErrorKind::kValue, "shape", shape, typed).shape;
  if (!agreed.is_pairwise()) {
    compare.require_same("tensor that they mean",
                         [](const Declaration& d) { return concat("#", d.tag); });
  }
  agreed.root = source;
  const Entry& own_entry = roster.entries[own.rank];
  std::set<std::string_view> node_devices;
  for (const Declared& peer : all) {
    Shape arriving = compare.flow_into(peer, source);
    if (peer.rank == own.rank && agreed.discovers_outputs) agreed.outputs = std::move(arriving);
    agreed.parts_adjoin &= peer.declaration->parts_adjoin;
    const Entry& entry = roster.entries[peer.rank];
    if (!agreed.has_node_collective() || entry.node != own_entry.node) continue;
    const std::string& device = peer.declaration->node_device;
    // NCCL and RCCL can't work together.
    if (device.empty() || !node_devices.insert(device).second || entry.backend != own_entry.backend)
      agreed.node_device.clear();
  }
  return agreed;
}

}  // namespace

std::ostream& operator<<(std::ostream& out, Operation operation) {
  constexpr std::array kNames = {"all_reduce",     "reduce", "broadcast", "all_gather",
                                 "reduce_scatter", "gather", "scatter",   "all_to_all",
                                 "barrier",        "send",   "recv"};
  return out << kNames.at(std::size_t(operation));
}

std::uint64_t Declaration::item_bytes() const {
  return checked_multiply(count_elements(shape), info(dtype).size_bytes);
}

std::string Declaration::encode() const {
  ByteWriter out;
  out.put_enum(operation);
  out.put_enum(reduction);
  for (const Strategy strategy : {local, global}) {
    out.put_enum(strategy.kind);
    out.put_uint(strategy.arity);
  }
  out.put_uint(root);
  out.put_uint(tag);
  out.put_enum(dtype);
  for (const Shape* const counts : {&shape, &inputs, &outputs}) put_counts(out, *counts);
  out.put_uint((discovers_outputs ? 1 : 0) + (has_node_collective() ? 2 : 0) + (failure ? 4 : 0) +
               (parts_adjoin ? 8 : 0));
  if (has_node_collective()) out.put_bytes(node_device);
  if (failure) {
    out.put_enum(failure->kind() <= ErrorKind::kPeer ? failure->kind() : ErrorKind::kRuntime);
    out.put_bytes(std::string_view(failure->what()).substr(0, kMaxFailureChars));
  }
  return std::string(out.view());
}

Declaration Declaration::decode(std::string_view bytes) {
  ByteReader in(bytes);
  Declaration d;
  d.operation = get_enum(in, kReceive);
  d.reduction = get_enum(in, Reduction::kXor);
  for (Strategy* const strategy : {&d.local, &d.global}) {
    strategy->kind = get_enum(in, Strategy::kLastKind);
    strategy->arity = in.get_below(kBeyondU32, "an arity");
  }
  d.root = in.get_below(kNoRank + 1, "a rank");
  d.tag = in.get_below(kBeyondU32, "a tag");
  d.dtype = get_enum(in, DType(kDTypes.size() - 1));
  d.shape = get_counts(in, kMaxRank);
  d.inputs = get_counts(in, kMaxPeers);
  d.outputs = get_counts(in, kMaxPeers);
  const std::uint64_t flags = in.get_below(16, "a declaration's flags");
  d.discovers_outputs = (flags & 1) != 0;
  d.parts_adjoin = (flags & 8) != 0;
  if ((flags & 2) != 0) d.node_device = in.get_bytes().substr(0, kMaxIdentityBytes);
  if ((flags & 4) != 0) {
    const ErrorKind kind = get_enum(in, ErrorKind::kPeer);
    d.failure = Error(kind, in.get_bytes().substr(0, kMaxFailureChars));
  }
  return d;
}

void check_form(const Declaration& d, Rank rank, Rank peers) {
  const auto require = [](bool condition, const auto&... why) {
    if (!condition) throw Error(ErrorKind::kValue, why...);
  };
  const bool rooted = d.is_pairwise() || d.operation == kReduce || d.operation == kGather ||
                      d.operation == kScatter;
  require(d.root < peers || (d.root == kNoRank && !rooted),
          "it names a peer that is not among the ", peers, " of its group");
  require(!d.is_pairwise() || d.root != rank,
          "a peer can't send to itself, or receive from itself");
  const auto [inputs, outputs] = arity(d, rank, peers);
  require(d.inputs.size() == inputs && d.outputs.size() == (d.discovers_outputs ? 0 : outputs),
          "it takes ", inputs, " inputs and ", outputs, " outputs here, not ", d.inputs.size(),
          " and ", d.outputs.size());
  if (!d.inputs.empty() && !d.outputs.empty()) {
    const auto own = [rank](const Shape& counts) { return counts[counts.size() == 1 ? 0 : rank]; };
    require(own(d.inputs) == own(d.outputs), "its own part has a length of ", own(d.inputs),
            " in the input, but ", own(d.outputs), " in the output");
  }
  require(!d.discovers_outputs || (outputs > 0 && !d.reduces()), "it has no sizes to discover");
  for (const Shape* const counts : {&d.inputs, &d.outputs}) {
    for (const std::int64_t count : *counts) checked_multiply(count, std::int64_t(d.item_bytes()));
  }
  for (const Strategy strategy : {d.local, d.global}) {
    require(strategy != Strategy::tree(0), "a tree needs an arity of 1 or more");
    require(strategy.kind != Strategy::Kind::kRing || d.operation == kAllReduce,
            "a ring is only for all-reduce");
  }
  if (d.reduces()) check_reducible(d.dtype, d.reduction);
}

Declaration agree(std::span<const Declared> all, Rank self, const Roster& roster) {
  for (const auto& [rank, declaration] : all) {
    try {
      if (const std::optional<Error>& failure = declaration->failure) throw Error(*failure);
      check_form(*declaration, rank, roster.size());
    } catch (const Error& error) {
      throw Error(error.kind(), declaration->operation, " failed at ", roster.name(rank), ": ",
                  error.what());
    }
  }
  const Declared& own = *std::ranges::find(all, self, &Declared::rank);
  if (!own.declaration->is_pairwise()) {
    Comparison(all, roster).require_same("operation", [](const Declaration& d) {
      return d.operation;
    });
  }
  try {
    return complete(all, own, roster);
  } catch (const Error& error) {
    const Operation operation = own.declaration->operation;
    throw Error(error.kind(), own.declaration->is_pairwise() ? "send and recv" : concat(operation),
                ": ", error.what());
  }
}

}  // namespace teletensor::collective
