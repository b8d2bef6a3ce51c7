// This includes every op on tensors.
#pragma once

#include "teletensor/creation.h"
#include "teletensor/elementwise.h"
#include "teletensor/indexing.h"
#include "teletensor/neural.h"
#include "teletensor/reductions.h"
