// Shares images between call sites, and checks them against their keys.
#include "images.h"

#include <cstdio>

#include "error.h"
#include "reader.h"
#include "weak_cache.h"

namespace jaxkern {
namespace {

WeakCache<const std::string>& Images() {
  static auto& images = *new WeakCache<const std::string>;
  return images;
}

std::shared_ptr<const std::string> Verified(std::string_view key, std::string image) {
  char crc[9];
  std::snprintf(crc, sizeof crc, "%08x", Crc32(image));
  CheckIntact(key.starts_with(crc));
  return std::make_shared<const std::string>(std::move(image));
}

std::string Expand(std::string_view attribute) {
  std::string image;
  for (size_t i = 0; i < attribute.size(); ++i) {
    if (attribute[i] != 0) {
      image += attribute[i];
    } else {
      CheckIntact(++i < attribute.size());
      image.append(static_cast<unsigned char>(attribute[i]), '\0');
    }
  }
  return image;
}

}  // namespace

std::shared_ptr<const std::string> FindImage(std::string_view key, std::string_view attribute) {
  return Images().Get(std::string(key), [&] {
    Check(!attribute.empty(),
          "this executable names a large kernel image by its hash, and this process does not "
          "have it. Lower the function in this process first, or store it with jax.export.");
    return Verified(key, Expand(attribute));
  });
}

std::shared_ptr<const std::string> HoldImage(std::string_view key, std::string_view image) {
  return Images().Get(std::string(key), [&] { return Verified(key, std::string(image)); });
}

}  // namespace jaxkern
