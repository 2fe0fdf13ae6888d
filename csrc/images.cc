// Shares images between call sites, and checks them against their keys.
#include "images.h"

#include <cstdio>

#include "error.h"
#include "reader.h"
#include "weak_cache.h"

namespace jaxkern {

std::shared_ptr<const std::string> FindImage(std::string_view key, std::string_view bytes) {
  static auto& images = *new WeakCache<const std::string>;
  return images.Get(std::string(key), [&] {
    Check(!bytes.empty(),
          "this executable names a large kernel image by its hash, and this process does not "
          "have it. Lower the function in this process first, or store it with jax.export.");
    char crc[9];
    std::snprintf(crc, sizeof crc, "%08x", Crc32(bytes));
    CheckIntact(key.starts_with(crc));
    return std::make_shared<const std::string>(bytes);
  });
}

}  // namespace jaxkern
