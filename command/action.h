// This is what a command does, in the form that the command line keeps until it has been parsed.
#pragma once

#include <functional>
#include <type_traits>

namespace teletensor {

// The action returns whether all is well. One that returns nothing is well unless it throws.
template <class Action>
std::function<bool()> with_verdict(const Action& action) {
  if constexpr (std::is_void_v<std::invoke_result_t<const Action&>>) {
    return [action] {
      action();
      return true;
    };
  } else {
    return action;
  }
}

}  // namespace teletensor
