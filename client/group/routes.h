// A copy between two sessions goes from worker to worker, and never through this process.
#pragma once

#include "client/group/remote_group.h"

namespace teletensor::client {

// Takes its place in both streams, like an op. The first copy between two sessions waits for their
// workers to link, and throws if they can't. The source's session lingers until the copy has
// arrived. Any thread may call it.
void transfer(const std::shared_ptr<Connection>& source, Place from,
              const std::shared_ptr<Connection>& target, Place to, std::uint64_t size_bytes);

}  // namespace teletensor::client
