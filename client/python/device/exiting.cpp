#include "client/python/device/exiting.h"

#include <cstdio>

#include "client/python/device/devices.h"

namespace teletensor::device {
namespace {

using Clock = std::chrono::steady_clock;

thread_local std::optional<Clock::time_point> deadline;
thread_local std::optional<Clock::time_point> next_notice;
std::atomic<bool> has_untold_failure = false;

std::string describe(const net::Endpoint& server, const Error& error) {
  has_untold_failure = true;
  std::string text = concat("teletensor: an op failed at ", server,
                            ", and the program ended its session before a wait could raise that. "
                            "With TELETENSOR_BLOCKING=1 its own line does.\n");
  std::istringstream lines(error.what());
  for (std::string line; std::getline(lines, line);) text += concat("  ", printable(line), "\n");
  return text;
}

// A local save would have held the program up too, so this has no limit but the session's own.
void finish_saves(client::Connection& session) {
  deadline = Clock::time_point::max();
  next_notice = Clock::now() + std::chrono::seconds(3);
  if (const std::optional<Error> failure = session.finish_saves())
    std::fputs(describe(session.link().endpoint, *failure).c_str(), stderr);
  next_notice.reset();
  deadline.reset();
}

}  // namespace

bool is_finishing() { return deadline.has_value(); }

void block_while_finishing(const std::function<bool()>& wait_briefly) {
  do {
    if (Clock::now() >= deadline) throw Error(ErrorKind::kDeadline, "the server is still at work");
    if (!next_notice || Clock::now() < *next_notice) continue;
    next_notice.reset();
    std::fputs(
        "teletensor: waiting for the server to finish a save; teletensor.detach() would not\n",
        stderr);
  } while (!wait_briefly());
}

std::string finish_sessions(std::optional<int> port, std::chrono::milliseconds limit) {
  std::string text;
  deadline = Clock::now() + limit;
  for (const auto& session : all_sessions()) {
    const net::Endpoint& server = session->link().endpoint;
    if (port && (server.host != "127.0.0.1" || server.port != port)) continue;
    for (const Error& error : session->finish()) text += describe(server, error);
  }
  deadline.reset();
  return text;
}

bool end_sessions(bool has_failed) {
  if (in_forked_child()) return false;
  for (const auto& session : all_sessions()) finish_saves(*session);
  const std::chrono::seconds limit = has_failed ? std::chrono::seconds(0) : client::kFinishTime;
  std::fputs(finish_sessions(std::nullopt, limit).c_str(), stderr);
  for (const auto& session : all_sessions()) session->close();
  return has_untold_failure;
}

}  // namespace teletensor::device
