// Failures inside a handler: thrown where they are found, and handed to XLA at the boundary.
#pragma once

#include <exception>
#include <sstream>
#include <stdexcept>
#include <string>

#include "xla/ffi/api/ffi.h"

namespace jaxkern {

namespace ffi = xla::ffi;

template <class... Parts>
std::string Concat(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

template <class... Parts>
[[noreturn]] void Fail(const Parts&... parts) {
  throw std::runtime_error(Concat(parts...));
}

template <class... Parts>
void Check(bool condition, const Parts&... parts) {
  if (!condition) [[unlikely]] {
    Fail(parts...);
  }
}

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
