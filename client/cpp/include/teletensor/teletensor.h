// This includes all of teletensor's C++ library.
#pragma once

#include "teletensor/autodiff.h"
#include "teletensor/capture.h"
#include "teletensor/checkpoint.h"
#include "teletensor/collective.h"
#include "teletensor/distributed.h"
#include "teletensor/dlpack.h"
#include "teletensor/experts.h"
#include "teletensor/limits.h"
#include "teletensor/local_server.h"
#include "teletensor/nn.h"
#include "teletensor/ops.h"
#include "teletensor/optimizers.h"
#include "teletensor/packed.h"
#include "teletensor/quantization.h"
#include "teletensor/safetensors.h"
#include "teletensor/sharding.h"
