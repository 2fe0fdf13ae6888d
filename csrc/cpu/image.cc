// Reads and validates an image.
#include "cpu/image.h"

#include <algorithm>
#include <charconv>

#include "fail.h"
#include "reader.h"

namespace jaxkern::cpu {
namespace {

constexpr int64_t kVersion = 1;
constexpr int64_t kMaxVariableBytes = int64_t{1} << 36;
constexpr int64_t kMaxLocalBytes = 1 << 19;

// Removes and returns what precedes the first `separator`.
std::string_view Split(std::string_view& text, char separator) {
  std::string_view first = text.substr(0, text.find(separator));
  text.remove_prefix(std::min(text.size(), first.size() + 1));
  return first;
}

uint64_t Hex(std::string_view digits) {
  uint64_t value = 0;
  if (digits.empty()) return value;
  auto [end, error] = std::from_chars(digits.data(), digits.data() + digits.size(), value, 16);
  CheckIntact(error == std::errc() && end == digits.data() + digits.size());
  return value;
}

// How many there are of each thing that an operand can name.
struct Counts {
  size_t variables, functions, registers = 0, locals = 0, labels = 0;

  bool Allow(const Operand& operand) const {
    switch (operand.kind) {
      case Operand::kRegister:
      case Operand::kNegated:
        return operand.value < registers;
      case Operand::kVariable:
        return operand.value < variables;
      case Operand::kLocal:
        return operand.value < locals;
      case Operand::kFunction:
        return operand.value < functions;
      case Operand::kLabel:
        return operand.value < labels;
      default:
        return true;
    }
  }
};

Operand ReadOperand(std::string_view& line, const Counts& counts, int depth = 0) {
  std::string_view word = Split(line, ' ');
  CheckIntact(!word.empty() && depth < 4);
  Operand operand;
  operand.kind = Operand::Kind(word[0]);
  operand.text = word;
  auto is_one_of = [&](std::string_view kinds) { return kinds.find(operand.kind) != kinds.npos; };
  if (is_one_of("[{(<")) {
    while (!line.starts_with(';')) operand.items.push_back(ReadOperand(line, counts, depth + 1));
    Split(line, ' ');
  } else if (!is_one_of("%_?")) {
    word.remove_prefix(1);
    operand.value = Hex(Split(word, '+'));
    operand.offset = Hex(word);
    CheckIntact(is_one_of("rnifdvlFL") && counts.Allow(operand));
  }
  return operand;
}

std::vector<Operand> ReadOperands(std::string_view line, const Counts& counts) {
  std::vector<Operand> operands;
  while (!line.empty()) operands.push_back(ReadOperand(line, counts));
  return operands;
}

Space ReadSpace(std::string_view name) {
  if (name == "global") return Space::kGlobal;
  if (name == "const") return Space::kConst;
  if (name == "shared") return Space::kShared;
  CheckIntact(name == "param");
  return Space::kParam;
}

Variable ReadVariable(Reader& in, const Counts& counts) {
  Variable variable{std::string(in.Bytes()),
                    std::string(in.Bytes()),
                    ReadSpace(in.Bytes()),
                    in.Int(0, kMaxVariableBytes),
                    in.Int(1, 64),
                    std::string(in.Bytes()),
                    {}};
  int64_t size = std::ssize(variable.initial);
  CheckIntact(size <= variable.size);
  variable.relocations = in.List([&] {
    int64_t offset = in.Int(0, size), first = in.Int(0, 7);
    int64_t bytes = in.Int(1, std::min(8 - first, size - offset));
    bool generic = in.Bool();
    std::string_view word = in.Bytes();
    Operand target = ReadOperand(word, counts);
    CheckIntact(target.kind == Operand::kVariable || target.kind == Operand::kFunction);
    return Relocation{offset, first, bytes, generic, target};
  });
  return variable;
}

Routine ReadRoutine(Reader& in, Counts counts, size_t places) {
  Routine routine;
  routine.name = in.Bytes();
  routine.defined = in.Bool();
  for (unsigned char bits : in.Bytes()) routine.registers.push_back(bits);
  routine.locals = in.List([&] { return in.Int(0, kMaxLocalBytes); });
  counts.registers = routine.registers.size();
  counts.locals = routine.locals.size();
  routine.results = ReadOperands(in.Bytes(), counts);
  routine.parameters = ReadOperands(in.Bytes(), counts);
  std::string_view code = in.Bytes();
  CheckIntact(code.empty() || code.ends_with('\n'));
  counts.labels = std::count(code.begin(), code.end(), '\n') + 1;
  while (!code.empty()) {
    std::string_view line = Split(code, '\n');
    uint64_t place = Hex(Split(line, ' '));
    CheckIntact(place < places);
    routine.statements.push_back(
        {uint32_t(place), ReadOperand(line, counts), Split(line, ' '), ReadOperands(line, counts)});
  }
  return routine;
}

}  // namespace

Image::Image(std::string_view record) {
  Reader in(record);
  int64_t version = in.Int();
  Check(version == kVersion, "this program holds a kernel for the CPU of version ", version,
        ", and this release reads version ", kVersion, ". Upgrade jaxkern.");
  places =
      in.List([&] { return Place{std::string(in.Bytes()), in.Int(), std::string(in.Bytes())}; });
  Counts counts{size_t(in.Int(0, record.size())), size_t(in.Int(1, record.size()))};
  while (variables.size() < counts.variables) variables.push_back(ReadVariable(in, counts));
  while (routines.size() < counts.functions) {
    routines.push_back(ReadRoutine(in, counts, places.size()));
  }
  in.Finish();
  CheckIntact(!places.empty() && routines[0].defined);
}

}  // namespace jaxkern::cpu
