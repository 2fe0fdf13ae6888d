// An image as the interpreter runs it: each PTX instruction has become a few bound steps.
#pragma once

#include <cstddef>
#include <functional>
#include <stdexcept>

#include "cpu/image.h"
#include "cpu/lanes.h"

namespace jaxkern::cpu {

class Warp;

// Room for 32 narrow lanes. A wide register takes two rows.
struct alignas(64) Row {
  std::byte bytes[kLanes * 4];
};

enum class Rounding : uint8_t { kNearest, kZero, kDown, kUp };

using Action = std::function<void(Warp&, Mask)>;

struct Step {
  enum Kind : uint8_t { kCompute, kRounded, kBranch, kAction };
  enum Guard : uint8_t { kAlways, kIf, kUnless };

  Kind kind = kAction;
  Guard guard = kAlways;
  Rounding rounding = Rounding::kNearest;
  uint32_t place = 0;
  uint32_t run = 0;  // how many steps from here on are unguarded computations
  Kernel kernel = nullptr;
  Value result, sources[4], predicate;
  uint32_t target = 0;  // of a branch, in `Program::steps`
  Action action;
};

// Part of a frame's local memory, for each thread.
struct Local {
  uint32_t offset, size;
};

// Where an argument or a result of a call lies: in a register, or else in local memory.
struct Passed {
  bool in_register;
  Value value;
  Local local;  // has the size in both cases
};

struct Function {
  bool defined = false;
  std::vector<uint32_t> starts;  // the first step of each statement, and of the final return
  uint32_t rows = 0, local_bytes = 0;
  std::vector<Local> locals;
  std::vector<Passed> results, parameters;
};

// Thrown for an instruction that the interpreter does not implement.
struct Refusal : std::runtime_error {
  using runtime_error::runtime_error;
};

struct Program {
  explicit Program(std::string_view record);

  // "file:line", and the text of that line on a line of its own. Both are empty if unknown.
  std::string Where(uint32_t place) const;
  std::string Quote(uint32_t place) const;

  std::vector<Place> places;
  std::vector<Variable> variables;
  std::vector<Function> functions;  // the kernel comes first
  std::vector<Step> steps;
  std::vector<Row> constants;
  std::vector<Action> prologue;  // computes the invariants, once in a launch
  uint32_t invariant_rows = 0;

  // Shared variables, as indices of `variables`. All dynamic arrays are one variable.
  std::vector<uint32_t> shared;
  uint32_t narrowest_store = 4;  // in bytes, of those that may reach shared memory
  bool blocks_interact = false;  // so that their order may show
  bool prints = false;
};

}  // namespace jaxkern::cpu
