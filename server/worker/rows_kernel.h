// This is the kernel of `store::rows`, which takes a batch's rows from an entry of the store. It
// needs of a backend only its copies.
#pragma once

#include "server/worker/storage_access.h"

namespace teletensor::server {

inline constexpr std::string_view kRowsOp = "store::rows";

// When it runs, `uses` must be those of its call.
std::unique_ptr<Kernel> prepare_rows(const Signature& signature, Backend& backend,
                                     const std::vector<StorageUse>& uses);

}  // namespace teletensor::server
