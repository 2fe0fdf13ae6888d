// Turns statements into steps. A rule takes the modifiers that it implements and emits steps for
// them. A statement with any modifier left over is refused, so none is ever ignored.
#pragma once

#include <initializer_list>
#include <map>
#include <optional>
#include <span>

#include "cpu/program.h"

namespace jaxkern::cpu {

struct Type {
  enum Kind { kBits, kUnsigned, kSigned, kFloat, kPredicate };

  bool operator==(std::string_view other) const { return name == other; }
  bool wide() const { return bits == 64; }
  bool is_signed() const { return kind == kSigned; }
  bool is_float() const { return kind == kFloat; }
  bool packed() const { return name.ends_with("x2"); }

  std::string_view name;
  Kind kind;
  int bits;
};

constexpr Type kPred{"pred", Type::kPredicate, 1}, kB32{"b32", Type::kBits, 32},
    kB64{"b64", Type::kBits, 64}, kF32{"f32", Type::kFloat, 32};

// `[base + offset]`
struct Address {
  Space space;
  Value base;  // narrow for shared memory, and else wide
  uint64_t offset;
};

class Binder {
 public:
  using Names = std::initializer_list<std::string_view>;

  Binder(const Image& image, Program& program);
  void Bind(size_t routine);

  // The opcode and its modifiers.
  std::string_view opcode() const { return opcode_; }
  bool Take(std::string_view modifier);
  int TakeOne(Names modifiers);  // its index, or -1
  int NeedOne(Names modifiers);
  std::optional<Type> PeekType() const;
  Type TakeType(Names allowed = {});  // the first that is left
  Space TakeSpace();
  int TakeVector();
  std::optional<Rounding> TakeRounding();
  void TakeCacheHints();  // and their operand

  [[noreturn]] void Refuse(std::string_view why = "") const;
  void Require(bool condition) const;

  // The operands. Each must be used.
  size_t size() const { return operands_.size(); }
  const Operand& operator[](size_t index);
  // The items of a vector of that length; a length of one also takes a bare operand.
  std::span<const Operand> Items(const Operand& operand, size_t count) const;

  bool IsPeek() const { return peeks_[index_]; }  // see analysis.h
  bool IsPredicate(const Operand& operand) const;
  // Whether nothing reads what this statement writes to `operand`.
  bool IsUnused(const Operand& operand) const;
  Value Read(const Operand& operand, const Type& type);
  Value Read(size_t index, const Type& type) { return Read((*this)[index], type); }
  Address ReadAddress(const Operand& operand, Space space);
  // The frame's variable that holds all `bytes` at the address, if it is known by name.
  std::optional<Local> NamedLocal(const Operand& address, uint32_t bytes) const;
  Passed Pass(const Operand& operand, bool result);
  // Writes `value`, which must not be used again.
  void Write(const Operand& operand, const Type& type, Value value);
  void Write(const Type& type, Value value) { Write((*this)[0], type, value); }
  // The register that an action must write for it to end up in `operand`.
  Value Output(const Operand& operand, const Type& type);

  Value Special(std::string_view name);
  Value Carry();  // the flag of extended arithmetic
  void Assign(Value target, Value value);

  Value Constant(uint64_t bits, bool wide = false);
  Value Temporary(bool wide);
  // A value that a thread has alike in every block. `fill` computes the given lanes of it.
  Value Invariant(bool wide, std::function<void(Warp&, Mask, Value)> fill);
  Value Apply(const Operation& operation, std::initializer_list<Value> sources,
              Rounding rounding = Rounding::kNearest);
  void Emit(Action action);
  void EmitBranch(const Operand& label);

  const Image& image;
  Program& program;

 private:
  struct Register {
    std::optional<Value> value;
    size_t first = 0, last = 0, uses_in_first = 0;  // statements
    size_t definitions = 0;
    bool confined = true;  // to one basic block
    bool borrowed = false;
  };
  struct Deferred {
    const Operand* operand;
    Type type;
    Value value;
  };

  void Survey();
  void LayOutLocals();
  void BindStatement();
  void BindGuard();
  void Recycle(const Operand& operand);
  Value Allocate(bool wide, bool borrow);
  Value RegisterOf(const Operand& operand, bool written);
  Value Resize(Value value, bool wide, bool is_signed);
  Value AddressOf(const Operand& operand);
  Step& AddStep(Step::Kind kind);
  void AddComputation(Kernel kernel, Value result, std::initializer_list<Value> sources,
                      Rounding rounding);

  std::map<std::pair<uint64_t, bool>, Value> constants_;
  std::map<std::string_view, Value> specials_;

  const Routine* routine_ = nullptr;
  Function* function_ = nullptr;
  std::vector<Register> registers_;
  std::vector<bool> peeks_;
  std::optional<Value> carry_;
  std::vector<Value> spare_[2];  // narrow and wide

  size_t index_ = 0;
  const Statement* statement_ = nullptr;
  std::string_view opcode_;
  std::vector<std::string_view> modifiers_;
  std::span<const Operand> operands_;
  uint64_t used_operands_ = 0;
  Step::Guard guard_ = Step::kAlways;
  Value predicate_;
  std::vector<Value> temporaries_;
  std::vector<Deferred> deferred_;
};

// The address of a module's variable or function, in its own space or as a generic one.
uint64_t SymbolAddress(const Program& program, const Operand& symbol, bool generic);

using Rule = void (*)(Binder&);
using Rules = std::map<std::string_view, Rule>;

// The rules of each file. Those for floats apply where the statement's first type is a float.
Rules FloatRules();
Rules IntegerRules(), BitRules(), MoveRules(), ConvertRules(), LoadStoreRules(), AtomicRules(),
    AsyncRules(), ControlRules(), CollectiveRules(), MatrixRules(), VideoRules();

// Shared between those files.
Value ReadSpecial(Binder& b, std::string_view name);
Value Not(Binder& b, Value predicate);
void BindLibraryCall(Binder& b, std::string_view name, std::vector<Passed> results,
                     std::vector<Passed> arguments);
// Makes the whole warp wait for each other at this instruction.
void EmitConvergence(Binder& b);

}  // namespace jaxkern::cpu
