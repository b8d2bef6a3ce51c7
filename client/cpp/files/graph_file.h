// These read and write the file of a captured graph, in format version 1. It uses the encodings of
// `Batch.code` in the schema.
//
//   file     = "TTGRAPH\0" version:u64 size:u64 sha256 program constant-bytes*
//   program  = count layout*               The inputs.
//              count (size:uint sha256)*   The constants, whose bytes follow the program in turn.
//              count step*
//              count (layout place)*       The outputs.
//   step     = signature:bytes operand* seed:u64
//   operand  = place | int | f64           For a tensor, a whole number or a real one.
//   place    = 0 | slot+1 offset:uint      0 is for an empty tensor.
//
// `size` and the first `sha256` are the program's.
#pragma once

#include <filesystem>

#include "shared/backends/capture/program.h"

namespace teletensor::detail {

void save_program(const std::filesystem::path& path, const capture::Program& program);

// What it returns has passed its check.
capture::Program load_program(const std::filesystem::path& path);

}  // namespace teletensor::detail
