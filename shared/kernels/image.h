// These are positions in a tensor of [batch, channels, depth, height, width]. One with fewer
// spatial axes has leading ones of size 1.
#pragma once

#include "shared/kernels/frame.h"
#include "shared/ops/core/windows.h"

namespace teletensor::kernels {

struct Place {
  Index item = 0;
  Index channel = 0;
  Index spatial[3] = {};
};

struct Image {
  explicit Image(const Array& array) {
    for (std::size_t axis = 0; axis < array.rank(); ++axis) {
      const std::size_t to = axis < 2 ? axis : axis + 5 - array.rank();
      sizes[to] = array.sizes[axis];
      strides[to] = array.strides[axis];
    }
  }

  // The place of that element, in row-major order.
  TT_HOST_DEVICE Place place_of(Index element) const {
    Place place;
    for (int axis = 2; axis >= 0; --axis) {
      place.spatial[axis] = element % sizes[axis + 2];
      element /= sizes[axis + 2];
    }
    place.channel = element % sizes[1];
    place.item = element / sizes[1];
    return place;
  }

  TT_HOST_DEVICE Index offset(Index item, Index channel, const Index (&spatial)[3]) const {
    return (item * strides[0]) + (channel * strides[1]) + (spatial[0] * strides[2]) +
           (spatial[1] * strides[3]) + (spatial[2] * strides[4]);
  }

  TT_HOST_DEVICE Index channel_elements() const { return sizes[2] * sizes[3] * sizes[4]; }

  Index sizes[5] = {1, 1, 1, 1, 1};
  Index strides[5] = {};
};

// Calls `visit(point)` for each point of a box, in row-major order.
template <class Visit>
TT_HOST_DEVICE void each_point(Index depth, Index height, Index width, const Visit& visit) {
  Index point[3] = {};
  for (point[0] = 0; point[0] < depth; ++point[0]) {
    for (point[1] = 0; point[1] < height; ++point[1]) {
      for (point[2] = 0; point[2] < width; ++point[2]) visit(point);
    }
  }
}

}  // namespace teletensor::kernels
