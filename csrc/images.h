// The images that custom calls run: cubins, decoded PTX for the interpreter, or LTO IR.
#pragma once

#include <memory>
#include <string>
#include <string_view>

namespace jaxkern {

// The image with that key, which is 8 hex digits of its CRC-32 and then a content hash. `bytes`
// is the call's `image` attribute. It is empty where a large image went by its key alone, and
// the image must then be held elsewhere in the process. An image lives as long as its holders.
std::shared_ptr<const std::string> FindImage(std::string_view key, std::string_view bytes);

}  // namespace jaxkern
