// A Runner carries out one schedule over a link. Wave w is the w-th chunk of every piece. A peer
// works on a window of waves, oldest first, and grants its senders the waves that it has opened.
// That bounds what it must hold, and can't deadlock, since the oldest unfinished wave is in
// everyone's window. It throws if the backend fails or a peer breaks the protocol. It is for one
// thread at a time.
#pragma once

#include <map>
#include <set>

#include "shared/backends/backend.h"
#include "shared/collective/fabric.h"
#include "shared/collective/schedule.h"

namespace teletensor::collective {

// The most that one peer can send another in one call before it is granted more.
inline constexpr std::size_t kMaxUngrantedBytes = std::size_t{64} << 20;

struct Operands {
  std::vector<Region> inputs;
  std::vector<Region> outputs;
};

class Runner {
 public:
  // `header` has the sender, the queue and the tag. It only sends until `begin`.
  Runner(Schedule schedule, const Declaration& call, Rank peers, Operands operands,
         Backend& backend, Fabric& fabric, const Header& header);

  // The peers have agreed, so the outputs may be written.
  void begin();
  void deliver(const Header& header, std::string_view chunk);
  void grant(Rank from, std::uint32_t waves);
  // For when the link has room again.
  void resume();

  bool finished() const { return agreed_ && strands_.empty(); }
  // The peer that the oldest chunk waits for.
  Rank awaited() const;

 private:
  // A wave, and an index into the pieces.
  using Key = std::pair<std::uint32_t, std::uint32_t>;

  // One chunk, on its way through its piece's steps.
  struct Strand {
    const Piece& piece;
    std::uint64_t offset_bytes;
    std::size_t size_bytes;
    std::size_t next_step = 0;
    const char* value = nullptr;  // Null while it is the input's, unread.
    std::unique_ptr<char[]> scratch;
    std::vector<std::pair<Rank, std::string>> early;
  };

  std::uint32_t waves_of(const Piece& piece) const;
  bool may_send(Rank to, std::uint32_t wave) const;
  void advance(Key key);
  void absorb(Strand& strand, std::span<const char> arrived);
  void slide_window();

  const char* value_of(Strand& strand);
  char* target_of(Strand& strand);
  char* address_in(const Region& region, const Strand& strand);
  void store(Strand& strand);

  Schedule schedule_;
  DType dtype_;
  Reduction reduction_;
  Rank peers_;
  Operands operands_;
  Backend& backend_;
  Fabric& fabric_;
  Header header_;
  std::size_t chunk_bytes_;
  std::uint32_t window_;

  bool agreed_ = false;
  std::uint32_t waves_ = 0;
  std::uint32_t opened_ = 0;
  std::uint32_t announced_;
  std::map<std::uint32_t, std::uint32_t> receiving_;  // Indices of pieces, by id.
  std::map<Rank, std::uint32_t> waves_from_;
  std::map<Rank, std::uint32_t> granted_by_;
  std::map<Key, Strand> strands_;
  std::map<Rank, std::set<Key>> blocked_on_;
};

}  // namespace teletensor::collective
