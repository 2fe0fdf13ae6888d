// The words for a kernel's fault. The interpreter and checked launches on a GPU both use them.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace jaxkern {

// What an error calls a region of memory.
struct Label {
  std::string name;          // empty where it has none
  std::string kind;          // such as "float32" or "shared memory"
  int64_t element_size = 1;  // of a variable, this is only its alignment
  bool is_buffer = false;
};

// What an instruction does at an address.
struct Attempt {
  enum Kind : uint8_t { kRead, kWrite, kAtomic };

  Kind kind;
  uint32_t bytes, alignment;
  uint32_t element_bytes;
};

// Past these distances, an address no longer counts as an index into its region.
inline constexpr int64_t kSharedReach = int64_t{5} << 16, kReach = int64_t{5} << 34;

// Such as "x[12]". Variables in PTX have no type, so the size of an access helps to guess it.
std::string NameElement(const Label& label, int64_t offset, int64_t access_bytes);

// Such as "read of 4 bytes at x[12]".
std::string NameAttempt(const Attempt& attempt, const Label& label, int64_t offset);

// What is wrong with an access so far into a region, or nothing.
std::string DescribeMiss(const Attempt& attempt, const Label& label, int64_t offset, uint64_t size,
                         bool writable, bool batched);
std::string DescribeMisaligned(const Attempt& attempt, const Label& label, int64_t offset,
                               uint64_t size);

// An access that reaches no region. `where` is its address, or the element that it would be.
enum class Stray { kNull, kWild, kShared, kReturned, kFreed };
std::string DescribeStray(Attempt::Kind kind, Stray stray, std::string_view where);

std::string DescribeAssertion(std::string_view condition);
std::string DescribeBadCall(uint64_t address);
inline constexpr char kTrapWords[] = "the kernel executed a trap.";
inline constexpr char kLocalAtomicWords[] = "atomic operation on local memory.";
inline constexpr char kBadFreeWords[] =
    "free of a pointer that is not from malloc, or is freed already.";

// Where a fault happened.
struct Scene {
  std::string_view kernel;
  std::string_view file;  // empty if it is not known
  int64_t line;
  std::string_view text;  // of the line
  std::array<uint32_t, 3> block, thread;
  int64_t example;
  const std::vector<int64_t>& batch;
};

[[noreturn]] void FailAt(const Scene& scene, std::string_view message);

std::string Triple(const std::array<uint32_t, 3>& index);

}  // namespace jaxkern
