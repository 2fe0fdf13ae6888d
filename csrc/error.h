// Failures inside a handler: thrown where they are found, and handed to XLA at the boundary.
#pragma once

#include <exception>

#include "fail.h"
#include "xla/ffi/api/ffi.h"

namespace jaxkern {

namespace ffi = xla::ffi;

// Runs `body`, and returns what it throws as XLA's error.
template <class Body>
ffi::Error Guard(Body&& body) {
  try {
    body();
    return ffi::Error::Success();
  } catch (const std::exception& error) {
    return ffi::Error::Internal(Concat("jaxkern: ", error.what()));
  }
}

}  // namespace jaxkern
