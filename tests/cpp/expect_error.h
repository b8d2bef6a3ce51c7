// Checks the kind of an Error and a part of its message.
#pragma once

#include <gtest/gtest.h>

#include "shared/base/error.h"

namespace teletensor::testing {

// Returns the message.
template <class Action>
std::string expect_error(ErrorKind kind, std::string_view part, const Action& action) {
  try {
    action();
  } catch (const Error& error) {
    EXPECT_EQ(error.kind(), kind) << error.what();
    EXPECT_NE(std::string_view(error.what()).find(part), std::string_view::npos) << error.what();
    return error.what();
  }
  ADD_FAILURE() << "nothing was thrown; expected: " << part;
  return {};
}

}  // namespace teletensor::testing
