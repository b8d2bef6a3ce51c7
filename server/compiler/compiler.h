// A compiler is the process that gets one session's graphs compiled. It answers from its user's
// cache, or else has a Helper do the work. It never looks inside a graph or a library, so it can be
// trusted with that cache and with the helper's limits.
//
// A job is a message of three parts: the device's index, the target and the graph. The answer is a
// product, or else one part that says why there is none.
#pragma once

#include "server/compiler/graph_cache.h"
#include "server/compiler/helper.h"

namespace teletensor::server {

enum ProductPart : std::uint8_t { kInterfacePart, kLibraryPart, kOpsPart, kProductParts };

// Serves the worker at kWorkerChannelDescriptor, until that closes or SIGTERM comes.
void run_compiler(const HelperOptions& options, const GraphCache& cache);

// For `doctor`: what graphs would be compiled with. Throws what is missing.
std::string describe_compiler(const HelperOptions& options);

}  // namespace teletensor::server
