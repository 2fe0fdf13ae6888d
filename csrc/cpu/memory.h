// The addresses that a kernel sees. They are not the host's: the high bits name a region, such
// as one argument, so every access can be checked and every error can name what it missed.
#pragma once

#include <cstdlib>
#include <memory>
#include <string>
#include <vector>

#include "cpu/program.h"
#include "faults.h"

namespace jaxkern::cpu {

// Each region owns a window of addresses. Where it starts in there varies, so that an index that
// is off by a large power of two does not land inside another region.
template <int kShift>
struct Windows {
  static constexpr uint64_t kStagger = uint64_t{3} << (kShift - 5);
  static constexpr uint64_t kMaxSize = 2 * kStagger;

  static constexpr uint64_t Start(uint64_t number) {
    return (number << kShift) + uint32_t(number) % 7 * kStagger;
  }
  static constexpr uint64_t Number(uint64_t address) {
    return (address + (uint64_t{1} << (kShift - 2))) >> kShift;
  }
};

using Regions = Windows<40>;
using SharedVariables = Windows<22>;  // in 32 bits, from 1 on
using LocalVariables = Windows<22>;   // within a frame's region

// Regions by number. The variables are followed by the buffers, and those by the heap's blocks.
constexpr uint64_t kSharedRegion = 1, kFunctionRegion = 2, kFirstVariable = 3;
constexpr uint64_t kFirstFrame = 1 << 22;  // and one more for each level of calls

constexpr uint32_t kMaxDepth = 4096;
constexpr uint64_t kSharedWindow = Regions::Start(kSharedRegion);
constexpr uint64_t kMaxSharedVariables = 1022, kMaxLocalVariables = 1 << 15;

constexpr uint64_t FunctionAddress(uint64_t index) {
  return Regions::Start(kFunctionRegion) + 16 * index;
}

struct Region {
  char* data = nullptr;
  uint64_t size = 0;
  Space space = Space::kGeneric;  // stays so where nothing is mapped
  bool writable = false;
  const Label* label = nullptr;
};

// A region as the lanes of a warp see it.
struct Span : Region {
  uint64_t start = 0;        // its address
  uint64_t lane_stride = 0;  // lanes have local memory of their own
};

// How the lanes of an access lie. If they are consecutive, the idle ones would be in bounds too.
enum class Pattern : uint8_t { kScattered, kSame, kConsecutive };

// The global, constant and parameter memory of one example of a launch.
struct Memory {
  // Adds a region with memory of its own, which holds zeros.
  Region& Allocate(uint64_t size, Space space, bool writable, const Label* label);

  int64_t example = 0;
  std::vector<Region> regions;
  struct Free {
    void operator()(char* data) const { std::free(data); }
  };
  std::vector<std::unique_ptr<char, Free>> owned;  // by region
  uint64_t heap_bytes = 0;
};

// Fills memory with NaN.
void Poison(void* data, size_t bytes);

}  // namespace jaxkern::cpu
