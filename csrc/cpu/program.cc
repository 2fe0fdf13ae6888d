// Makes a program of an image.
#include "cpu/program.h"

#include <algorithm>
#include <cstring>

#include "cpu/analysis.h"
#include "cpu/binder.h"
#include "cpu/memory.h"
#include "cpu/refusal.h"
#include "cpu/rounding.h"
#include "fail.h"

namespace jaxkern::cpu {

uint64_t SymbolAddress(const Program& program, const Operand& symbol, bool generic) {
  if (symbol.kind == Operand::kFunction) return FunctionAddress(symbol.value);
  auto shared = std::ranges::find(program.shared, symbol.value);
  if (shared == program.shared.end()) {
    return Regions::Start(kFirstVariable + symbol.value) + symbol.offset;
  }
  uint32_t address = SharedVariables::Start(shared - program.shared.begin() + 1) + symbol.offset;
  return generic ? kSharedWindow + address : address;
}

Program::Program(std::string_view record) {
  IeeeEnvironment environment;
  Image image(record);
  places = std::move(image.places);
  variables = std::move(image.variables);
  for (size_t i = 0; i < variables.size(); ++i) {
    if (variables[i].space == Space::kShared) shared.push_back(i);
  }
  if (shared.size() > kMaxSharedVariables || variables.size() > kFirstFrame / 2) {
    throw Refusal("it has more variables than the interpreter allows.");
  }
  for (Variable& variable : variables) {
    for (const Relocation& relocation : std::exchange(variable.relocations, {})) {
      uint64_t address =
          SymbolAddress(*this, relocation.target, relocation.generic) >> 8 * relocation.first_byte;
      std::memcpy(variable.initial.data() + relocation.offset, &address, relocation.bytes);
    }
  }
  functions.resize(image.routines.size());
  Binder binder(image, *this);
  for (size_t i = 0; i < functions.size(); ++i) {
    functions[i].defined = image.routines[i].defined;
    if (functions[i].defined) binder.Bind(i);
    blocks_interact |= StoresMayCollide(image.routines[i]);
  }
  for (size_t i = steps.size() - 1; i-- > 0;) {
    bool plain = steps[i].kind == Step::kCompute && steps[i].guard == Step::kAlways;
    steps[i].run = plain ? steps[i + 1].run + 1 : 0;
  }
}

std::string FindRefusal(std::string_view image) {
  try {
    Program program(image);
    return "";
  } catch (const Refusal& refusal) {
    return refusal.what();
  } catch (const std::runtime_error&) {
    return "Its PTX is malformed, or declares more memory than the interpreter allows.";
  }
}

std::string Program::Where(uint32_t place) const {
  return place ? Concat(places[place].file, ":", places[place].line) : "";
}

std::string Program::Quote(uint32_t place) const {
  const Place& line = places[place];
  return line.text.empty() ? "" : Concat("\n    line ", line.line, " | ", line.text);
}

}  // namespace jaxkern::cpu
