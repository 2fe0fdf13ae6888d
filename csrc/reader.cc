// Checked reading of records.
#include "reader.h"

#include <array>
#include <cstring>

#include "error.h"

namespace jaxkern {

uint32_t Crc32(std::string_view bytes) {
  static constexpr auto table = [] {
    std::array<uint32_t, 256> remainders{};
    for (uint32_t byte = 0; byte < 256; ++byte) {
      uint32_t r = byte;
      for (int bit = 0; bit < 8; ++bit) r = (r >> 1) ^ (r & 1 ? 0xedb88320u : 0);
      remainders[byte] = r;
    }
    return remainders;
  }();
  uint32_t crc = ~0u;
  for (unsigned char byte : bytes) crc = (crc >> 8) ^ table[(crc ^ byte) & 0xff];
  return ~crc;
}

void CheckIntact(bool condition) {
  Check(condition, "the attributes of this custom call are damaged. Export the function again.");
}

Reader::Reader(std::string_view record) : rest_(record) {
  int64_t crc = Int();
  CheckIntact(crc == Crc32(rest_));
}

std::string_view Reader::Take(size_t size) {
  CheckIntact(size <= rest_.size());
  std::string_view taken = rest_.substr(0, size);
  rest_.remove_prefix(size);
  return taken;
}

int64_t Reader::Int(int64_t min, int64_t max) {
  int64_t value;
  std::memcpy(&value, Take(sizeof value).data(), sizeof value);
  CheckIntact(min <= value && value <= max);
  return value;
}

std::string_view Reader::Bytes() { return Take(Int()); }

void Reader::Finish() const { CheckIntact(rest_.empty()); }

}  // namespace jaxkern
