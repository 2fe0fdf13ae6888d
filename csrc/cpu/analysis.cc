// Follows what registers are computed from, whatever the order of the instructions.
#include "cpu/analysis.h"

#include <algorithm>
#include <set>
#include <tuple>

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

// Names an address by what it was first computed as, through moves, casts and constant offsets.
class Addresses {
 public:
  using Name = std::tuple<char, uint64_t, uint32_t>;

  explicit Addresses(const Routine& routine) : sources_(routine.registers.size()) {
    for (const auto& [place, guard, opcode, operands] : routine.statements) {
      bool copies = opcode.starts_with("mov.") || opcode.starts_with("cvta.") ||
                    opcode.starts_with("cvt.u64.u32") || opcode.starts_with("cvt.u32.u64");
      bool adds = opcode.starts_with("add.s") && operands.size() == 3 &&
                  operands[2].kind == Operand::kInteger;
      if ((adds || (copies && operands.size() == 2)) && operands[0].kind == Operand::kRegister) {
        sources_[operands[0].value] = {&operands[1], adds ? operands[2].value : 0};
      }
    }
  }

  Name Of(const Statement& statement) const {
    auto address = std::ranges::find(statement.operands, Operand::kAddress, &Operand::kind);
    if (address == statement.operands.end() || address->items.empty()) return {};
    const Operand* base = &address->items[0];
    uint64_t offset = base->offset;
    for (int i = 0; i < 8 && base->kind == Operand::kRegister && sources_[base->value].first; ++i) {
      auto [source, added] = sources_[base->value];
      base = source;
      offset += source->offset + added;
    }
    return {base->kind, base->value, offset};
  }

 private:
  std::vector<std::pair<const Operand*, uint64_t>> sources_;
};

}  // namespace

std::vector<bool> FindPeeks(const Routine& routine) {
  const std::vector<Statement>& statements = routine.statements;
  Addresses addresses(routine);
  std::vector<bool> peeks(statements.size());
  // A peek comes before its atomic, except in the loop of a compare-and-swap.
  for (bool backwards : {true, false}) {
    std::set<Addresses::Name> atomics;
    for (size_t n = 0; n < statements.size(); ++n) {
      size_t i = backwards ? statements.size() - 1 - n : n;
      std::string_view opcode = statements[i].opcode;
      if (opcode.starts_with("bar") && !opcode.starts_with("bar.warp")) atomics.clear();
      if (opcode.starts_with("atom.") && (backwards || opcode.find(".cas") != opcode.npos)) {
        atomics.insert(addresses.Of(statements[i]));
      }
      if (opcode.starts_with("ld.") && atomics.contains(addresses.Of(statements[i])))
        peeks[i] = true;
    }
  }
  return peeks;
}

bool StoresMayCollide(const Routine& routine) {
  Origins origins(routine);
  return std::ranges::any_of(routine.statements, [&](const Statement& statement) {
    return StoresGlobally(statement) && origins.Of(statement.operands[0]) != kBlockIndex;
  });
}

}  // namespace jaxkern::cpu
