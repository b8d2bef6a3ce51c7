// A keeper is the process through which one session reaches its user's store. A worker is confined
// before it is known whose it will be, so it can't open those files by name. It asks its keeper,
// and gets descriptors. The supervisor starts one when the worker first asks, and it ends with
// that.
//
// It is not confined, and so reads only the short messages of `KeeperRequest`, never an entry.
#pragma once

#include "server/store/pull.h"

namespace teletensor::server {

void run_keeper(const StoreFolder& folder, const PullOptions& pulling);

}  // namespace teletensor::server
