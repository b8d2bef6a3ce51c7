// A program's signals are meant for its own threads, and never for those that the client starts.
#pragma once

#include <pthread.h>

#include <csignal>

namespace teletensor::client {

inline void block_signals_in_this_thread() {
  sigset_t all;
  sigfillset(&all);
  pthread_sigmask(SIG_BLOCK, &all, nullptr);
}

}  // namespace teletensor::client
