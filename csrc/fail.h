// Throwing an error whose message is made of parts.
#pragma once

#include <sstream>
#include <stdexcept>
#include <string>

namespace jaxkern {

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

}  // namespace jaxkern
