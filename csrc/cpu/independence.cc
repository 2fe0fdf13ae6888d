// Follows what each register is computed from, whatever the order of the instructions.
#include "cpu/independence.h"

#include <algorithm>

namespace jaxkern::cpu {
namespace {

enum Origin : uint8_t { kBlockIndex = 1, kLoaded = 2 };

class Origins {
 public:
  explicit Origins(const Routine& routine) : origins_(routine.registers.size()) {
    for (bool changed = true; changed;) {
      changed = false;
      for (const Statement& statement : routine.statements) changed |= Follow(statement);
    }
  }

  uint8_t Of(const Operand& operand) const {
    uint8_t origins = operand.kind == Operand::kRegister   ? origins_[operand.value]
                      : operand.text.starts_with("%ctaid") ? kBlockIndex
                                                           : 0;
    for (const Operand& item : operand.items) origins |= Of(item);
    return origins;
  }

 private:
  bool Follow(const Statement& statement) {
    if (statement.operands.empty() || statement.operands[0].kind == Operand::kAddress) return false;
    uint8_t origins = 0;
    for (size_t i = 1; i < statement.operands.size(); ++i) {
      const Operand& source = statement.operands[i];
      bool loads = source.kind == Operand::kAddress && !statement.opcode.starts_with("ld.param");
      origins |= loads ? uint8_t{kLoaded} : Of(source);
    }
    return Add(statement.operands[0], origins);
  }

  bool Add(const Operand& operand, uint8_t origins) {
    bool changed = operand.kind == Operand::kRegister && origins & ~origins_[operand.value];
    if (changed) origins_[operand.value] |= origins;
    for (const Operand& item : operand.items) changed |= Add(item, origins);
    return changed;
  }

  std::vector<uint8_t> origins_;
};

bool StoresGlobally(const Statement& statement) {
  auto has = [&](std::string_view part) { return statement.opcode.find(part) != part.npos; };
  return (statement.opcode.starts_with("st.") || has("wmma.store")) &&
         !(has(".shared") || has(".local") || has(".param")) && !statement.operands.empty();
}

}  // namespace

bool StoresMayCollide(const Routine& routine) {
  Origins origins(routine);
  return std::ranges::any_of(routine.statements, [&](const Statement& statement) {
    return StoresGlobally(statement) && origins.Of(statement.operands[0]) != kBlockIndex;
  });
}

}  // namespace jaxkern::cpu
