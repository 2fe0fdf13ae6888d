// The interpreter's image: a kernel's PTX with its names resolved. jaxkern/_ptx/decode.py writes
// it and describes the stored format. Reading checks every index in it.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace jaxkern::cpu {

enum class Space : uint8_t { kGeneric, kGlobal, kConst, kShared, kLocal, kParam };

struct Operand {
  enum Kind : char {
    kRegister = 'r',
    kNegated = 'n',
    kInteger = 'i',
    kFloat = 'f',
    kDouble = 'd',
    kVariable = 'v',
    kLocal = 'l',
    kFunction = 'F',
    kLabel = 'L',
    kSpecial = '%',
    kSink = '_',
    kOther = '?',
    kAddress = '[',
    kVector = '{',
    kList = '(',
    kPair = '<',
  };

  Kind kind = kSink;
  uint64_t value = 0;  // an index, or a literal's bits
  uint64_t offset = 0;
  std::string_view text;
  std::vector<Operand> items;
};

struct Statement {
  uint32_t place;
  Operand guard;
  std::string_view opcode;  // with its modifiers
  std::vector<Operand> operands;
};

// A line of source. The first of an image stands for none.
struct Place {
  std::string file;
  int64_t line;
  std::string text;
};

// Bytes of an address, in an initialiser.
struct Relocation {
  int64_t offset, first_byte, bytes;
  bool generic;
  Operand target;
};

struct Variable {
  std::string name;   // in the PTX
  std::string label;  // in messages
  Space space;
  int64_t size;  // zero for dynamic shared memory
  int64_t element_size;
  std::string initial;  // what it leaves out is zero
  std::vector<Relocation> relocations;
};

struct Routine {
  std::string_view name;
  bool defined;
  std::vector<int64_t> registers;  // their bits
  std::vector<int64_t> locals;     // their bytes
  std::vector<Operand> results, parameters;
  std::vector<Statement> statements;
};

// Its views point into the record.
struct Image {
  explicit Image(std::string_view record);

  std::vector<Place> places;
  std::vector<Variable> variables;  // the kernel's parameters come first
  std::vector<Routine> routines;    // the kernel comes first
};

}  // namespace jaxkern::cpu
