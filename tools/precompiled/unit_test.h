// Precompiled for the C++ tests.
#pragma once

#include <gtest/gtest.h>

#include "tools/precompiled/standard.h"
