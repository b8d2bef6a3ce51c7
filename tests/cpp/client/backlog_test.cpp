// A simulated program that sends as fast as it may, to a simulated server.

#include "client/connection/backlog.h"

#include <gtest/gtest.h>

namespace teletensor::testing {
namespace {

using client::Backlog;
using Seconds = std::chrono::duration<double>;

struct Outcome {
  double longest_queue_seconds = 0;  // In the second half of the run.
  double busy_share = 0;
};

Outcome simulate(double guessed_seconds, double real_seconds, double round_trip_seconds) {
  constexpr double kRunSeconds = 600;
  const auto at = [](double seconds) {
    return Backlog::Clock::time_point(
        std::chrono::duration_cast<Backlog::Clock::duration>(Seconds(seconds + 1)));
  };
  Backlog backlog;
  backlog.define(0, guessed_seconds);
  backlog.note_sealed(/*drains=*/true, at(-round_trip_seconds));
  backlog.note_receipt(at(0));
  Outcome outcome;
  std::deque<double> receipts;
  double server_done = 0;
  for (double now = 0; now < kRunSeconds; receipts.pop_front()) {
    while (!backlog.is_full()) {
      int ops = 0;
      for (; !backlog.ends_stretch(); ++ops) backlog.add_op(0);
      backlog.note_sealed(/*drains=*/false, at(now));
      server_done = std::max(server_done, now + (round_trip_seconds / 2)) + (ops * real_seconds);
      receipts.push_back(server_done + (round_trip_seconds / 2));
      outcome.busy_share += ops * real_seconds;
    }
    if (now > kRunSeconds / 2)
      outcome.longest_queue_seconds = std::max(outcome.longest_queue_seconds, server_done - now);
    backlog.note_receipt(at(now = receipts.front()));
  }
  outcome.busy_share /= server_done;
  return outcome;
}

TEST(Backlog, KeepsTheServerBusyAndItsQueueUnderTwoSecondsWhateverTheFirstGuess) {
  for (const double error : {0.02, 0.3, 1.0, 10.0, 30.0}) {
    for (const double real_seconds : {1e-4, 1e-2, 0.3}) {
      for (const double round_trip_seconds : {0.0, 0.04, 0.25}) {
        SCOPED_TRACE(::testing::Message()
                     << error << " " << real_seconds << " " << round_trip_seconds);
        const Outcome outcome = simulate(real_seconds * error, real_seconds, round_trip_seconds);
        EXPECT_LT(outcome.longest_queue_seconds, 2);
        EXPECT_GT(outcome.busy_share, 0.99);
      }
    }
  }
}

TEST(Backlog, OpsThatWereQuickerThanGuessedDoNotMakeTheLinkSeemFaster) {
  Backlog backlog;
  const double first_guess = backlog.upload_bytes_per_second();
  backlog.define(0, 1);
  backlog.add_op(0);
  backlog.add_upload(8);
  backlog.note_sealed(/*drains=*/true, {});
  backlog.note_receipt(Backlog::Clock::time_point(std::chrono::milliseconds(1)));
  EXPECT_EQ(backlog.upload_bytes_per_second(), first_guess);
}

}  // namespace
}  // namespace teletensor::testing
