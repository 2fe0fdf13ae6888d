// The part of the binder that reads opcodes and their modifiers.
#include <algorithm>

#include "cpu/binder.h"
#include "fail.h"

namespace jaxkern::cpu {
namespace {

constexpr Type kTypes[] = {
    kPred,
    {"b1", Type::kBits, 1},
    {"b8", Type::kBits, 8},
    {"b16", Type::kBits, 16},
    kB32,
    kB64,
    {"u2", Type::kUnsigned, 2},
    {"u4", Type::kUnsigned, 4},
    {"u8", Type::kUnsigned, 8},
    {"u16", Type::kUnsigned, 16},
    {"u32", Type::kUnsigned, 32},
    {"u64", Type::kUnsigned, 64},
    {"s2", Type::kSigned, 2},
    {"s4", Type::kSigned, 4},
    {"s8", Type::kSigned, 8},
    {"s16", Type::kSigned, 16},
    {"s32", Type::kSigned, 32},
    {"s64", Type::kSigned, 64},
    {"f16", Type::kFloat, 16},
    {"bf16", Type::kFloat, 16},
    {"f16x2", Type::kFloat, 32},
    {"bf16x2", Type::kFloat, 32},
    {"e4m3x2", Type::kFloat, 16},
    {"e5m2x2", Type::kFloat, 16},
    {"tf32", Type::kFloat, 32},
    kF32,
    {"f64", Type::kFloat, 64},
};

}  // namespace

bool Binder::Take(std::string_view modifier) {
  auto found = std::ranges::find(modifiers_, modifier);
  if (found == modifiers_.end()) return false;
  modifiers_.erase(found);
  return true;
}

int Binder::TakeOne(Names names) {
  for (std::string_view modifier : modifiers_) {
    auto found = std::ranges::find(names, modifier);
    if (found != names.end() && Take(modifier)) return found - names.begin();
  }
  return -1;
}

int Binder::NeedOne(Names names) {
  int index = TakeOne(names);
  Require(index >= 0);
  return index;
}

std::optional<Type> Binder::PeekType() const {
  for (std::string_view modifier : modifiers_) {
    auto type = std::ranges::find(kTypes, modifier, &Type::name);
    if (type != std::end(kTypes)) return *type;
  }
  return std::nullopt;
}

Type Binder::TakeType(Names allowed) {
  std::optional<Type> type = PeekType();
  Require(type && (!allowed.size() || std::ranges::count(allowed, type->name)));
  Take(type->name);
  return *type;
}

Space Binder::TakeSpace() {
  if (Take("global")) return Space::kGlobal;
  if (Take("const")) return Space::kConst;
  if (Take("local")) return Space::kLocal;
  if (TakeOne({"shared", "shared::cta"}) >= 0) return Space::kShared;
  if (TakeOne({"param", "param::entry", "param::func"}) >= 0) return Space::kParam;
  return Space::kGeneric;
}

// A 128-bit register is a vector of two.
int Binder::TakeVector() {
  auto whole = std::ranges::find(modifiers_, "b128");
  if (whole == modifiers_.end()) return 1 << (TakeOne({"v2", "v4", "v8"}) + 1);
  *whole = "b64";
  return 2;
}

std::optional<Rounding> Binder::TakeRounding() {
  int mode = TakeOne({"rn", "rz", "rm", "rp"});
  return mode < 0 ? std::nullopt : std::optional(Rounding(mode));
}

// There are no caches here, so these have no effect.
void Binder::TakeCacheHints() {
  while (TakeOne({"ca", "cg", "cs", "lu", "wb", "wt", "L1::evict_normal", "L1::evict_unchanged",
                  "L1::evict_first", "L1::evict_last", "L1::no_allocate", "L2::evict_normal",
                  "L2::evict_unchanged", "L2::evict_first", "L2::evict_last", "L2::64B", "L2::128B",
                  "L2::256B"}) >= 0) {
  }
  if (!Take("L2::cache_hint")) return;
  Require(size() > 0);
  operands_ = operands_.first(size() - 1);
}

void Binder::Require(bool condition) const {
  if (!condition) Refuse();
}

void Binder::Refuse(std::string_view why) const {
  std::string line = program.Where(statement_->place);
  throw Refusal(Concat("`", statement_->opcode, "`", line.empty() ? "" : " at ", line, " ",
                       why.empty() ? "is not implemented" : why, ".",
                       program.Quote(statement_->place)));
}

}  // namespace jaxkern::cpu
