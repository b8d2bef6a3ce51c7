// These move a tensor's bytes in pieces, so that no copy of the whole is held in between.
#pragma once

#include "client/cpp/state.h"

namespace teletensor::detail {

// Fills a tensor from `allocate`, or a contiguous part of one. `produce` is called with each piece
// to fill, in order.
void write_pieces(const Tensor& to, const std::function<void(std::span<char>)>& produce);

// Calls `consume` with the tensor's bytes in row-major order.
void read_pieces(const Tensor& from, const std::function<void(std::string_view)>& consume);

Region region_of(const Tensor& contiguous);

// The tensor's first element, or null if it is not in this process's memory.
char* host_address(const Tensor& tensor);

}  // namespace teletensor::detail
