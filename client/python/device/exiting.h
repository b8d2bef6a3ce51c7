// This ends a program's sessions when it exits. An op may have failed that no call has raised yet,
// so the last thing that a session does is to ask.
#pragma once

#include <chrono>
#include <functional>
#include <optional>
#include <string>

namespace teletensor::device {

// Waits for up to `limit` for the sessions with the server at that port of this machine, or with no
// port for all of them. Returns what to show of their failures that the program has not been told
// of.
std::string finish_sessions(std::optional<int> port, std::chrono::milliseconds limit);

// Shows those failures and closes every session. It needs no Python, and says whether there has
// been such a failure, now or before. A program that is failing anyway waits only for its saves.
bool end_sessions(bool has_failed);

// Whether this thread is in one of those two, and how it then blocks.
bool is_finishing();
void block_while_finishing(const std::function<bool()>& wait_briefly);

}  // namespace teletensor::device
