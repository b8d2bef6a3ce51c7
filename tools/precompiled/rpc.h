// Precompiled for code that speaks Cap'n Proto.
#pragma once

#include <capnp/message.h>
#include <capnp/rpc-twoparty.h>
#include <capnp/serialize.h>
#include <kj/async-io.h>

#include "tools/precompiled/standard.h"
