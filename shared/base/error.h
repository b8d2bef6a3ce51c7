// This includes Error, with the functions that its messages are made with.
#pragma once

#include "shared/base/text.h"
#include "teletensor/error.h"

namespace teletensor {

// Whatever is being thrown, as an Error. Call it only while handling a std::exception.
inline Error current_error() {
  try {
    throw;
  } catch (const Error& error) {
    return error;
  } catch (const std::bad_alloc&) {
    return Error(ErrorKind::kOutOfMemory, "out of memory; use smaller tensors");
  } catch (const std::exception& error) {
    return Error(ErrorKind::kRuntime, error.what());
  }
}

}  // namespace teletensor
