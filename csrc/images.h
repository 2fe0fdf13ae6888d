// The images that custom calls run: cubins, decoded PTX for the interpreter, or LTO IR.
// A key is 8 hex digits of the image's CRC-32 and then a content hash. An image lives as long as
// its holders.
#pragma once

#include <memory>
#include <string>
#include <string_view>

namespace jaxkern {

// The image of a call. In its `image` attribute, a zero byte and a count stand for that many zeros.
// The attribute is empty where the image went by its key alone, and must then be held elsewhere.
std::shared_ptr<const std::string> FindImage(std::string_view key, std::string_view attribute);

// Lets calls find `image` by its key.
std::shared_ptr<const std::string> HoldImage(std::string_view key, std::string_view image);

}  // namespace jaxkern
