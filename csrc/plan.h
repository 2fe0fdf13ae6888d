// The plan of a launch, which both handlers follow. jaxkern/_launch/plan.py writes it, and
// docs/architecture.md describes the stored format.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "error.h"
#include "open_batch.h"
#include "reader.h"

namespace jaxkern {

using Dim3 = std::array<uint32_t, 3>;

// An operand or a result of the custom call that the kernel can reach.
struct Buffer {
  enum Access { kInput, kUninitialised, kInitialised };

  Place place() const { return {access != kInput, index}; }

  std::string name;   // in C++, such as "x" or "params.out"
  std::string dtype;  // NumPy's name
  int64_t element_size;
  Access access;                 // an input is an operand, and the others are results
  int64_t index;                 // among the operands or among the results
  int64_t bytes;                 // of one example
  std::vector<int64_t> strides;  // in bytes, for each batch axis; 0 where examples share it
};

// A place in a parameter that receives a buffer's address.
struct Slot {
  int64_t buffer, parameter, offset;
};

// A module variable that receives a copy of a buffer before the launch.
struct Symbol {
  int64_t buffer;
  std::string name;
};

// A place that receives a TMA descriptor. Sizes are innermost first, and the enums the driver's.
struct TensorMap {
  Slot slot;
  int64_t data_type, swizzle;
  std::vector<uint64_t> dims;
  std::vector<uint32_t> box;
};

struct Plan {
  static constexpr int kLoop = -1;

  explicit Plan(std::string_view record);

  // For an open batch: gives the results their starting values, and returns the plan for the
  // examples that these buffers hold, which may be none.
  Plan Opened(ffi::RemainingArgs operands, ffi::RemainingRets results,
              const Transfers& transfers) const;

  // The memory of `buffer`, from the start of its first example to the end of its last. Throws if
  // the custom call has no such buffer, or one too small for the batch.
  std::span<char> Find(const Buffer& buffer, ffi::RemainingArgs operands,
                       ffi::RemainingRets results) const;
  // Where in there the example with that row-major index in the batch starts.
  int64_t Offset(const Buffer& buffer, int64_t example) const;
  // Whether a variable in global memory must get its initial value back before each launch.
  bool Resets(std::string_view variable) const;

  std::string name;
  std::string symbol;     // empty if the image starts with a CUfunction of this process instead
  std::string image_key;  // see images.h
  Dim3 grid, block;
  Dim3 cluster;  // zeros for none
  uint32_t shared;
  bool cooperative;
  bool writes_variables;                       // whether the kernel may write a module variable
  std::vector<std::array<int, 2>> attributes;  // CUfunction_attribute and value
  std::vector<std::string> parameters;         // their bytes, with the slots still empty

  std::vector<int64_t> batch;  // the vmapped axes, outermost first
  int64_t examples;            // their product
  // The grid dimension that a launch multiplies by its examples. The kernel is then a rewritten
  // one, whose last parameter is the int64 index of the launch's first example.
  int batch_dimension;

  std::vector<Buffer> buffers;
  std::vector<Slot> slots;
  std::vector<Symbol> symbols;
  std::vector<TensorMap> tensor_maps;

  // Version 1 ends here. What follows has defaults that say what it meant.
  int64_t examples_per_launch;               // the most that the grid's limit allows
  int64_t pack = 1;                          // how many of the blocks in `grid` one real block runs
  std::vector<std::string> written = {"*"};  // if `writes_variables`, which; "*" for any
  int64_t stack = 0;  // the bytes that a thread needs, or 0 if the driver knows
  // Makes the interpreter follow the plan as a GPU does, for tests. Otherwise it runs each example
  // on memory of its own, and the plan must be a loop.
  bool rehearsal = false;
  // If set, `batch` and the strides are as traced, and say only which buffers move on a level.
  std::optional<OpenBatch> open;
  int64_t peers = 1;       // the CPU devices of this process that run the program: see cpu/peers.h
  bool is_manual = false;  // under `shard_map`, where some of them may not make this launch

  // Not stored. The values that `Opened` found for the rewritten kernel's parameters before its
  // last one, in the order that jaxkern/_ptx/passes/batch.py lists.
  std::vector<uint64_t> batch_parameters;
};

}  // namespace jaxkern
