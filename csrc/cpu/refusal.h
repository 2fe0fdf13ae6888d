// Lets Python refuse a kernel when it lowers it, rather than when XLA compiles.
#pragma once

#include <string>
#include <string_view>

namespace jaxkern::cpu {

// What keeps the interpreter from running an image, or nothing.
std::string FindRefusal(std::string_view image);

}  // namespace jaxkern::cpu
