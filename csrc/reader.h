// Reads the records that jaxkern/_record.py writes. They may come from a damaged export, so
// every read is checked.
#pragma once

#include <cstdint>
#include <limits>
#include <string_view>
#include <vector>

namespace jaxkern {

// A record is a CRC-32 and then its fields. A field is a little-endian int64, or a length and
// that many bytes, or a count and that many items.
class Reader {
 public:
  explicit Reader(std::string_view record);

  int64_t Int(int64_t min = 0, int64_t max = std::numeric_limits<int64_t>::max());
  bool Bool() { return Int(0, 1); }
  std::string_view Bytes();

  template <class ReadItem>
  auto List(ReadItem read_item) {
    std::vector<decltype(read_item())> items;
    for (int64_t n = Int(0, rest_.size()); n > 0; --n) items.push_back(read_item());
    return items;
  }

  // Throws unless all fields were read.
  void Finish() const;

 private:
  std::string_view Take(size_t size);

  std::string_view rest_;
};

uint32_t Crc32(std::string_view bytes);

// Throws the error for a damaged record unless `condition` holds.
void CheckIntact(bool condition);

}  // namespace jaxkern
