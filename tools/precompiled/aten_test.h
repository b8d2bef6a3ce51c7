// Precompiled for the tests that take their expected values from ATen.
#pragma once

#include <ATen/ATen.h>

#include "tools/precompiled/unit_test.h"
