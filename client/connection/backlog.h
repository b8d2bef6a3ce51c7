// A Backlog estimates how long the server will take over the batches that it has not answered. A
// program may run only so far ahead, so that Ctrl-C never leaves much work queued.
//
// Each signature starts with a cautious guess of its time, and so does a byte each way on the link.
// The stream is cut into stretches of a fraction of a second. The last batch of each is answered
// only when the devices have finished it, and the times of the receipts then correct the guesses.
//
// It reads no clock, and the stream's lock guards it.
#pragma once

#include <array>
#include <chrono>
#include <deque>
#include <optional>
#include <string_view>
#include <vector>

#include "teletensor/dtype.h"

namespace teletensor::client {

// The first guess of an op's time, from its name and its tensors.
class OpTime {
 public:
  void add_tensor(DType dtype, double elements);
  double seconds(std::string_view op, bool on_gpu) const;

 private:
  double bytes_ = 0;
  std::array<double, 3> largest_{1, 1, 1};  // In elements, from the largest down.
  int element_bytes_ = 0;                   // Of the largest.
};

class Backlog {
 public:
  using Clock = std::chrono::steady_clock;

  Backlog();

  // For the signature that now has that number.
  void define(std::uint32_t signature, double guessed_seconds);

  // These add to the open batch.
  void add_op(std::uint32_t signature, double times = 1) { add(kFirstOp + signature, times); }
  void add_upload(std::size_t size_bytes) { add(kUplink, double(size_bytes)); }
  void add_download(std::size_t size_bytes) { add(kDownlink, double(size_bytes)); }
  // Whether the open batch ends a stretch. It should then be sent now, and paced.
  bool ends_stretch() const { return stretch_.seconds >= stretch_seconds_; }

  // `drains` says that the batch's wait is answered only once the devices are idle.
  void note_sealed(bool drains, Clock::time_point now);
  // For the oldest batch that had none.
  void note_receipt(Clock::time_point now);

  // The batches so far no longer hold the program back.
  void excuse_all();

  // The batch that is running doesn't count, so the server is never left idle behind a long op.
  bool is_full() const {
    return !sealed_.empty() && sealed_seconds_ - sealed_.front().seconds > most_seconds_;
  }
  double download_bytes_per_second() const { return 1 / costs_[kDownlink].seconds; }
  double upload_bytes_per_second() const { return 1 / costs_[kUplink].seconds; }

 private:
  static constexpr double kLeadSeconds = 0.4;
  // A stretch is short while the guesses are wrong. Then it is long, since each costs a batch.
  static constexpr double kShortStretchSeconds = 0.1;
  static constexpr double kLongStretchSeconds = 0.4;
  // Places in `costs_`.
  static constexpr std::size_t kUplink = 0;
  static constexpr std::size_t kDownlink = 1;
  static constexpr std::size_t kFirstOp = 2;

  struct Cost {
    double seconds = 0;  // Of one op or one byte.
    double least_seconds = 0;
    std::uint64_t last_stretch = 0;
  };

  struct Stretch {
    double seconds = 0;
    std::array<double, kFirstOp + 1> shares{};  // Of those: each direction's, and all the ops'.
    // The costs that it is made of, each with its seconds as they were then.
    std::vector<std::pair<std::size_t, double>> costs;
  };

  struct Sealed {
    double seconds = 0;
    Clock::time_point time;
    std::optional<Stretch> ends;
  };

  void add(std::size_t cost, double count);
  void correct_guesses(const Stretch& stretch, double least_seconds, double most_seconds);

  std::vector<Cost> costs_;
  double most_seconds_ = kLeadSeconds;  // And a round trip.
  double stretch_seconds_ = kShortStretchSeconds;
  double open_seconds_ = 0;
  Stretch stretch_;
  std::uint64_t stretch_number_ = 1;
  std::deque<Sealed> sealed_;  // The credit bounds it.
  double sealed_seconds_ = 0;

  // Of the stretch whose receipts are coming in.
  std::optional<Clock::time_point> started_;
  Clock::duration busy_{};
  Clock::time_point last_receipt_;
  Clock::duration quickest_ = Clock::duration::max();
};

}  // namespace teletensor::client
