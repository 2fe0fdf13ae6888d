// A batch whose sizes only the buffers of a call can tell: XLA has split it over devices, or an
// export left it symbolic. jaxkern/_call/partition.py writes the record and shapes the buffers.
//
// A buffer that some examples have to themselves has the shape [1, *levels, *example]. Along a
// level that its examples share it has any size, and only its first entry counts.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "error.h"
#include "reader.h"

namespace jaxkern {

// An operand or a result of the custom call.
struct Place {
  ffi::AnyBuffer In(ffi::RemainingArgs operands, ffi::RemainingRets results) const;

  bool is_result;
  int64_t index;
};

// How a handler reaches the memory of the buffers, after all that the program did before.
class Transfers {
 public:
  virtual void Copy(void* to, const void* from, size_t bytes) const = 0;
  virtual void ReadBack(void* host, const void* from, size_t bytes) const = 0;

 protected:
  ~Transfers() = default;
};

class OpenBatch {
 public:
  using Sizes = std::vector<int64_t>;

  explicit OpenBatch(Reader& in);

  // The examples on each level that this device's buffers have room for.
  Sizes Room(ffi::RemainingArgs operands, ffi::RemainingRets results) const;
  // Those of them that exist. XLA pads the last shards of a level that the devices do not divide.
  Sizes Real(Sizes room, ffi::RemainingArgs operands, const Transfers& transfers) const;
  // The bytes of a step on each level of a buffer, or 0 where `traced` has 0. No level is empty.
  Sizes Strides(ffi::AnyBuffer buffer, Sizes traced) const;
  // Gives results their starting values, where XLA's partitioner has dropped the aliases.
  void Start(ffi::RemainingArgs operands, ffi::RemainingRets results,
             const Transfers& transfers) const;

  size_t levels() const { return levels_.size(); }

 private:
  struct Level {
    Place whole;    // a buffer with an entry for each example
    int64_t size;   // over all devices, or 0 if symbolic
    int64_t marks;  // over all devices too
    Sizes uneven;   // the sizes of a shard that may hold padding
  };
  struct Alias {
    int64_t operand, result;
  };

  std::vector<Level> levels_;
  // The int32 operand [1, *levels, level], which counts down to 1 along each level. It is split as
  // the batch is, so its first entry tells where this device's part starts.
  std::optional<int64_t> marks_;
  std::vector<Alias> aliases_;
};

}  // namespace jaxkern
