// Precompiled for code that speaks Cap'n Proto. KJ's promises are left out: GCC forgets which
// warnings a precompiled header has turned off, and that one needs some off.
#pragma once

#include <capnp/message.h>
#include <capnp/serialize.h>

#include "tools/precompiled/standard.h"
