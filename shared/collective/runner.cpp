#include "shared/collective/runner.h"

#include <algorithm>
#include <bit>
#include <cstring>

#include "shared/base/error.h"
#include "shared/collective/arithmetic.h"

namespace teletensor::collective {
namespace {

using enum Step::Kind;

// The window fills 100 Gbit/s up to a round trip of a millisecond. A chunk stays in the processor's
// cache from its decryption, through its reduction, to its encryption for the next peer.
constexpr std::size_t kWindowBytes = std::size_t{16} << 20;
constexpr std::size_t kSmallestChunkBytes = std::size_t{16} << 10;

// A ring sends each chunk to its neighbour twice.
static_assert(2 * std::max(kWindowBytes, 2 * kSmallestChunkBytes * kMaxPeers) <=
              kMaxUngrantedBytes);

bool receives(const Step& step) { return step.kind != kSend && step.kind != kDivide; }

}  // namespace

Runner::Runner(Schedule schedule, const Declaration& call, Rank peers, Operands operands,
               Backend& backend, Fabric& fabric, const Header& header)
    : schedule_(std::move(schedule)),
      dtype_(call.dtype),
      reduction_(call.reduction),
      peers_(peers),
      operands_(std::move(operands)),
      backend_(backend),
      fabric_(fabric),
      header_(header),
      chunk_bytes_(std::clamp(std::bit_floor(kWindowBytes / 2 / schedule_.width),
                              kSmallestChunkBytes, kMaxPayloadBytes)),
      window_(std::max<std::size_t>(kWindowBytes / chunk_bytes_ / schedule_.width, 2)),
      announced_(window_) {
  for (std::uint32_t index = 0; index < schedule_.pieces.size(); ++index) {
    const Piece& piece = schedule_.pieces[index];
    const std::uint32_t waves = waves_of(piece);
    waves_ = std::max(waves_, waves);
    for (const Step& step : piece.steps) {
      if (!receives(step)) continue;
      receiving_[piece.id] = index;
      waves_from_[step.peer] = std::max(waves_from_[step.peer], waves);
    }
  }
  slide_window();
}

std::uint32_t Runner::waves_of(const Piece& piece) const {
  return (piece.size_bytes + chunk_bytes_ - 1) / chunk_bytes_;
}

void Runner::begin() {
  agreed_ = true;
  for (auto next = strands_.begin(); next != strands_.end();) advance((next++)->first);
  slide_window();
}

void Runner::slide_window() {
  while (opened_ < waves_ &&
         (strands_.empty() || opened_ < strands_.begin()->first.first + window_)) {
    const std::uint32_t wave = opened_++;
    for (std::uint32_t index = 0; index < schedule_.pieces.size(); ++index) {
      const Piece& piece = schedule_.pieces[index];
      if (wave >= waves_of(piece)) continue;
      const std::uint64_t done_bytes = wave * chunk_bytes_;
      const std::size_t size = std::min<std::uint64_t>(chunk_bytes_, piece.size_bytes - done_bytes);
      strands_.emplace(Key{wave, index}, Strand{piece, piece.offset_bytes + done_bytes, size});
      advance({wave, index});
    }
  }
  if (opened_ <= announced_ || (opened_ < waves_ && opened_ - announced_ < window_ / 4)) return;
  Header grant = header_;
  grant.kind = Header::Kind::kGrant;
  grant.wave = opened_;
  for (const auto& [sender, waves] : waves_from_) {
    grant.to = sender;
    if (waves > announced_) fabric_.send(grant, {});
  }
  announced_ = opened_;
}

bool Runner::may_send(Rank to, std::uint32_t wave) const {
  const auto granted = granted_by_.find(to);
  return (wave < window_ || (granted != granted_by_.end() && wave < granted->second)) &&
         fabric_.has_room(to);
}

void Runner::advance(Key key) {
  Strand& strand = strands_.at(key);
  while (strand.next_step < strand.piece.steps.size()) {
    const Step step = strand.piece.steps[strand.next_step];
    if (step.kind == kSend) {
      if (!may_send(step.peer, key.first)) {
        blocked_on_[step.peer].insert(key);
        return;
      }
      if (const auto blocked = blocked_on_.find(step.peer); blocked != blocked_on_.end())
        blocked->second.erase(key);
      Header chunk = header_;
      chunk.kind = Header::Kind::kChunk;
      chunk.to = step.peer;
      chunk.piece = strand.piece.id;
      chunk.wave = key.first;
      fabric_.send(chunk, {value_of(strand), strand.size_bytes});
      ++strand.next_step;
    } else if (!agreed_) {
      return;
    } else if (step.kind == kDivide) {
      absorb(strand, {});
    } else {
      const auto early =
          std::ranges::find(strand.early, step.peer, &std::pair<Rank, std::string>::first);
      if (early == strand.early.end()) return;
      absorb(strand, early->second);
      strand.early.erase(early);
    }
  }
  if (!agreed_) return;
  store(strand);
  strands_.erase(key);
}

// Takes the next step, which is not a send.
void Runner::absorb(Strand& strand, std::span<const char> arrived) {
  const char* const theirs = arrived.data();
  const Step::Kind kind = strand.piece.steps[strand.next_step++].kind;
  const std::size_t count = strand.size_bytes / info(dtype_).size_bytes;
  const char* const own = kind == kReceive ? nullptr : value_of(strand);
  char* const target = target_of(strand);
  if (kind == kReceive) {
    std::memcpy(target, theirs, strand.size_bytes);
  } else if (kind == kDivide) {
    divide(dtype_, target, own, count, peers_);
  } else {
    combine(dtype_, reduction_, target, kind == kReduce ? own : theirs,
            kind == kReduce ? theirs : own, count);
  }
  strand.value = target;
}

void Runner::deliver(const Header& header, std::string_view chunk) {
  const auto index = receiving_.find(header.piece);
  const auto found =
      index == receiving_.end() ? strands_.end() : strands_.find({header.wave, index->second});
  if (found == strands_.end() || found->second.size_bytes != chunk.size() ||
      found->second.early.size() == found->second.piece.steps.size()) {
    throw Error(ErrorKind::kProtocol, "a chunk is not in the schedule");
  }
  Strand& strand = found->second;
  const Step& step = strand.piece.steps[strand.next_step];
  if (!receives(step) || step.peer != header.from) {
    strand.early.emplace_back(header.from, chunk);
    return;
  }
  absorb(strand, chunk);
  advance(found->first);
  slide_window();
}

void Runner::grant(Rank from, std::uint32_t waves) {
  granted_by_[from] = std::max(granted_by_[from], waves);
  resume();
}

void Runner::resume() {
  for (auto& [peer, keys] : blocked_on_) {
    while (!keys.empty() && may_send(peer, keys.begin()->first)) advance(*keys.begin());
  }
  slide_window();
}

Rank Runner::awaited() const {
  const Strand& oldest = strands_.begin()->second;
  return oldest.piece.steps.at(oldest.next_step).peer;
}

// Null if the memory is a device's own.
char* Runner::address_in(const Region& region, const Strand& strand) {
  char* const start = backend_.host_address(*region.buffer);
  return start != nullptr ? start + region.offset_bytes + strand.offset_bytes : nullptr;
}

const char* Runner::value_of(Strand& strand) {
  if (strand.value != nullptr) return strand.value;
  const Region& input = operands_.inputs.at(strand.piece.input.value_or(kMaxPeers));
  strand.value = address_in(input, strand);
  if (strand.value != nullptr) return strand.value;
  strand.scratch = std::make_unique_for_overwrite<char[]>(strand.size_bytes);
  backend_.read_unordered(*input.buffer, input.offset_bytes + strand.offset_bytes,
                          {strand.scratch.get(), strand.size_bytes});
  return strand.value = strand.scratch.get();
}

char* Runner::target_of(Strand& strand) {
  if (strand.piece.output) {
    if (char* const address = address_in(operands_.outputs[*strand.piece.output], strand))
      return address;
  }
  if (!strand.scratch) strand.scratch = std::make_unique_for_overwrite<char[]>(strand.size_bytes);
  return strand.scratch.get();
}

void Runner::store(Strand& strand) {
  if (!strand.piece.output) return;
  const Region& output = operands_.outputs[*strand.piece.output];
  const char* const value = value_of(strand);
  if (char* const address = address_in(output, strand); address == nullptr) {
    backend_.write_unordered(*output.buffer, output.offset_bytes + strand.offset_bytes,
                             {value, strand.size_bytes});
  } else if (address != value) {
    std::memmove(address, value, strand.size_bytes);
  }
}

}  // namespace teletensor::collective
