#include "client/group/group.h"

#include <algorithm>
#include <numeric>

namespace teletensor::client {

Shape Group::split_rows(Sizes shape, std::int64_t total, Shape rows) const {
  const bool evenly = rows.empty();
  if (evenly) rows.assign(size(), total / size());
  if (std::ssize(rows) == size() && std::ranges::min(rows) >= 0 &&
      std::accumulate(rows.begin(), rows.end(), std::int64_t{0}, checked_add) == total)
    return rows;
  throw Error(ErrorKind::kValue, "a tensor of ", format_list(shape), " can't be split ",
              evenly ? "evenly" : "into the rows " + format_list(rows), " among ", size(),
              roster_->calls_peers_ranks ? " ranks; " : " peers; ",
              evenly ? "pad it" : "give a count for each, and make them add up");
}

}  // namespace teletensor::client
