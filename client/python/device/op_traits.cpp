#include "client/python/device/op_traits.h"

#include <algorithm>
#include <map>
#include <string>
#include <vector>

#include "shared/base/settings.h"

namespace teletensor::device {

bool has_trait(std::string_view name, Trait trait) {
  using enum Trait;
  // A name stands for all of the op's overloads, unless it has one. ATen's go without "aten::".
  static const std::map<Trait, std::vector<std::string>> kTable = {
      {kOverwrites, split_list("copy_ zero_ fill_ _foreach_zero_ _foreach_copy_ normal_ uniform_ "
                               "random_ bernoulli_ exponential_")},
      {kUpdatesRunningStatistics,
       split_list("native_batch_norm batch_norm_update_stats "
                  "batch_norm_gather_stats batch_norm_gather_stats_with_counts")},
      {kMovesIndices, split_list("index index_put _index_put_impl _index_put_impl_")},
      {kCrossesDevices, {"copy_"}},
      {kHasStaticShapes, split_list("index.Tensor repeat_interleave.Tensor _ctc_loss.default")},
      {kNumbersSetShapes, split_list("arange range")},
      {kSeeded, {"teletensor::attention"}},
      {kElementwise, {"where"}},
      {kRearranges, split_list("cat gather index_select kthvalue masked_select take")},
      {kResizesOutFirst, {"cat.out"}},
      {kExactOnIntegers,
       split_list("fill_ zero_ copy_ clone arange cat stack repeat flip tril triu constant_pad_nd "
                  "index index_select gather where masked_fill isin add sub rsub mul neg abs "
                  "minimum maximum eq ne lt le gt ge logical_and logical_or logical_xor "
                  "logical_not bitwise_and bitwise_or bitwise_xor bitwise_not all any sum cumsum "
                  "count_nonzero min max amin amax")},
      {kNeedsOwnKernel, {"mode"}},
      {kNeedsComposite,
       split_list("_batch_norm_no_update _batch_norm_with_update_functional "
                  "_native_batch_norm_legit_functional _native_batch_norm_legit_no_training")},
  };
  if (name.starts_with("aten::")) name.remove_prefix(std::string_view("aten::").size());
  const std::string_view base = name.substr(0, name.find('.'));
  const std::string overload = base == name ? concat(name, ".default") : std::string(name);
  return std::ranges::any_of(kTable.at(trait), [&](const std::string& listed) {
    return listed == base || listed == overload;
  });
}

}  // namespace teletensor::device
