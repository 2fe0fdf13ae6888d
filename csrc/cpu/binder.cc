// The part of the binder that gives registers their place, reads operands and emits steps.
#include "cpu/binder.h"

#include <algorithm>
#include <cstring>

#include "cpu/analysis.h"
#include "cpu/memory.h"
#include "cpu/warp.h"
#include "fail.h"
#include "reader.h"

namespace jaxkern::cpu {
namespace {

constexpr uint32_t kMaxInvariantRows = 256;

bool IsRegister(const Operand& operand) {
  return operand.kind == Operand::kRegister || operand.kind == Operand::kNegated;
}

template <class Visit>
void VisitLeaves(const Operand& operand, Visit&& visit) {
  visit(operand);
  for (const Operand& item : operand.items) VisitLeaves(item, visit);
}

template <class Visit>
void VisitLeaves(const Statement& statement, Visit&& visit) {
  visit(statement.guard);
  for (const Operand& operand : statement.operands) VisitLeaves(operand, visit);
}

Rule FindRule(const Binder& b) {
  static const Rules floats = FloatRules(), others = [] {
    Rules rules;
    for (auto more : {IntegerRules, BitRules, MoveRules, ConvertRules, LoadStoreRules, AtomicRules,
                      AsyncRules, ControlRules, CollectiveRules, MatrixRules, VideoRules}) {
      rules.merge(more());
    }
    return rules;
  }();
  std::optional<Type> type = b.PeekType();
  if (type && type->is_float() && floats.contains(b.opcode())) return floats.at(b.opcode());
  b.Require(others.contains(b.opcode()));
  return others.at(b.opcode());
}

uint64_t LiteralBits(const Operand& literal, const Type& type) {
  if (type.kind == Type::kPredicate) return literal.value ? ~0u : 0;
  if (type == "f32" && literal.kind == Operand::kDouble) {
    return ToLane(float(FromLane<double>(literal.value)));
  }
  if (type == "f64" && literal.kind == Operand::kFloat) {
    return ToLane(double(FromLane<float>(literal.value)));
  }
  return literal.value;
}

Operation Copy(bool wide) {
  return wide ? Simd([](uint64_t a) { return a; }) : Simd([](uint32_t a) { return a; });
}

}  // namespace

Binder::Binder(const Image& image, Program& program) : image(image), program(program) {
  Constant(0, true);  // what a `Value` is by default
}

void Binder::Bind(size_t routine) {
  routine_ = &image.routines[routine];
  function_ = &program.functions[routine];
  registers_.assign(routine_->registers.size(), {});
  for (auto& spare : spare_) spare.clear();
  carry_.reset();
  peeks_ = FindPeeks(*routine_);
  const Statement final_return{0, {}, "ret", {}};
  statement_ = &final_return;
  LayOutLocals();
  Survey();
  for (auto [operands, passed] : {std::pair(&routine_->results, &function_->results),
                                  std::pair(&routine_->parameters, &function_->parameters)}) {
    for (const Operand& operand : *operands) {
      CheckIntact(operand.kind == Operand::kRegister || operand.kind == Operand::kLocal);
      if (IsRegister(operand)) {
        registers_[operand.value].confined = false;
        registers_[operand.value].definitions += 2;
      }
      passed->push_back(Pass(operand, true));
    }
  }
  size_t first_step = program.steps.size(), count = routine_->statements.size();
  for (index_ = 0; index_ <= count; ++index_) {
    statement_ = index_ < count ? &routine_->statements[index_] : &final_return;
    function_->starts.push_back(program.steps.size());
    BindStatement();
  }
  for (Step& step : std::span(program.steps).subspan(first_step)) {
    if (step.kind == Step::kBranch) step.target = function_->starts[step.target];
  }
}

void Binder::LayOutLocals() {
  uint64_t bytes = 0;
  for (int64_t size : routine_->locals) {
    function_->locals.push_back({uint32_t(bytes), uint32_t(size)});
    bytes += (size + 7) / 8 * 8;
  }
  if (bytes > 1 << 21 || routine_->locals.size() > kMaxLocalVariables) {
    throw Refusal(Concat(routine_->name, " has more local memory than the interpreter allows."));
  }
  function_->local_bytes = bytes;
}

// Most registers live within one basic block. Those can share room, which keeps it in the cache.
void Binder::Survey() {
  const std::vector<Statement>& statements = routine_->statements;
  std::vector<size_t> blocks(statements.size() + 1);
  for (const Statement& statement : statements) {
    VisitLeaves(statement, [&](const Operand& operand) {
      if (operand.kind == Operand::kLabel) blocks[operand.value] = 1;
    });
  }
  for (size_t i = 0; i < statements.size(); ++i) {
    blocks[i + 1] += blocks[i];
    const std::vector<Operand>& operands = statements[i].operands;
    if (!operands.empty() && operands[0].kind != Operand::kAddress) {
      VisitLeaves(operands[0], [&](const Operand& operand) {
        if (IsRegister(operand)) ++registers_[operand.value].definitions;
      });
    }
    VisitLeaves(statements[i], [&](const Operand& operand) {
      if (!IsRegister(operand)) return;
      Register& r = registers_[operand.value];
      if (r.uses_in_first == 0) r.first = i;
      r.uses_in_first += r.first == i;
      r.last = i;
      r.confined &= blocks[i] == blocks[r.first];
    });
  }
}

void Binder::BindStatement() {
  std::string_view spelling = statement_->opcode;
  modifiers_.clear();
  for (size_t dot; (dot = spelling.rfind('.')) != spelling.npos;
       spelling = spelling.substr(0, dot)) {
    modifiers_.insert(modifiers_.begin(), spelling.substr(dot + 1));
  }
  opcode_ = spelling;
  operands_ = statement_->operands;
  used_operands_ = 0;
  Require(size() < 64);
  BindGuard();
  FindRule (*this)(*this);
  if (!modifiers_.empty()) {
    Refuse(Concat("has the modifier .", modifiers_[0], ", which is not implemented"));
  }
  if (size_t(std::countr_one(used_operands_)) < size()) {
    Refuse("is not implemented with these operands");
  }
  for (const Deferred& write : std::exchange(deferred_, {})) {
    Write(*write.operand, write.type, write.value);
  }
  for (Value value : std::exchange(temporaries_, {})) spare_[value.wide].push_back(value);
  VisitLeaves(*statement_, [&](const Operand& operand) { Recycle(operand); });
}

void Binder::BindGuard() {
  const Operand& guard = statement_->guard;
  guard_ = Step::kAlways;
  if (guard.kind == Operand::kSink) return;
  Require(IsRegister(guard));
  predicate_ = RegisterOf(guard, false);
  Require(!predicate_.wide);
  int mentions = 0;
  VisitLeaves(*statement_, [&](const Operand& operand) {
    mentions += IsRegister(operand) && operand.value == guard.value;
  });
  if (mentions > 1) predicate_ = Apply(Copy(false), {predicate_});  // The statement may change it.
  guard_ = guard.kind == Operand::kRegister ? Step::kIf : Step::kUnless;
}

void Binder::Recycle(const Operand& operand) {
  if (!IsRegister(operand)) return;
  Register& r = registers_[operand.value];
  if (r.last == index_ && std::exchange(r.borrowed, false)) {
    spare_[r.value->wide].push_back(*r.value);
  }
}

Value Binder::Allocate(bool wide, bool borrow) {
  if (borrow && !spare_[wide].empty()) {
    Value value = spare_[wide].back();
    spare_[wide].pop_back();
    return value;
  }
  if (function_->rows > 1 << 20) Refuse("needs more registers than the interpreter has");
  Value value{uint32_t(function_->rows * sizeof(Row)), Value::kFrame, wide};
  function_->rows += 1 + wide;
  return value;
}

Value Binder::Temporary(bool wide) { return temporaries_.emplace_back(Allocate(wide, true)); }

Value Binder::Invariant(bool wide, std::function<void(Warp&, Mask, Value)> fill) {
  if (program.invariant_rows >= kMaxInvariantRows) {
    Value value = Temporary(wide);
    Emit([=](Warp& w, Mask lanes) { fill(w, lanes, value); });
    return value;
  }
  Value value{uint32_t(program.invariant_rows * sizeof(Row)), Value::kInvariant, wide};
  program.invariant_rows += 1 + wide;
  program.prologue.push_back([=](Warp& w, Mask lanes) { fill(w, lanes, value); });
  return value;
}

Value Binder::Special(std::string_view name) {
  if (auto known = specials_.find(name); known != specials_.end()) return known->second;
  Value value = ReadSpecial(*this, name);
  if (value.bank != Value::kFrame) specials_[name] = value;
  return value;
}

Value Binder::RegisterOf(const Operand& operand, bool written) {
  Register& r = registers_[operand.value];
  if (!r.value) {
    r.borrowed = r.confined && written && r.first == index_ && r.uses_in_first == 1 &&
                 guard_ == Step::kAlways;
    r.value = Allocate(routine_->registers[operand.value] == 64, r.borrowed);
  }
  Require(!written || r.value->bank == Value::kFrame);
  return *r.value;
}

Value Binder::Carry() { return carry_ ? *carry_ : carry_.emplace(Allocate(false, false)); }

Value Binder::Constant(uint64_t bits, bool wide) {
  if (!wide) bits = uint32_t(bits);
  auto [entry, added] = constants_.try_emplace({bits, wide});
  if (added) {
    size_t row = program.constants.size();
    entry->second = {uint32_t(row * sizeof(Row)), Value::kConstant, wide};
    program.constants.resize(row + 1 + wide);
    auto* lanes = reinterpret_cast<char*>(program.constants.data() + row);
    for (int lane = 0; lane < kLanes; ++lane)
      std::memcpy(lanes + (lane * 4 << wide), &bits, 4 << wide);
  }
  return entry->second;
}

const Operand& Binder::operator[](size_t index) {
  if (index >= size()) Refuse("has too few operands");
  used_operands_ |= uint64_t{1} << index;
  return operands_[index];
}

std::span<const Operand> Binder::Items(const Operand& operand, size_t count) const {
  if (operand.kind != Operand::kVector && count == 1) return {&operand, 1};
  Require(operand.kind == Operand::kVector && operand.items.size() == count);
  return operand.items;
}

bool Binder::IsPredicate(const Operand& operand) const {
  return IsRegister(operand) && routine_->registers[operand.value] == 1;
}

bool Binder::IsUnused(const Operand& operand) const {
  if (operand.kind != Operand::kRegister) return operand.kind == Operand::kSink;
  const Register& r = registers_[operand.value];
  return r.confined && r.first == r.last && r.uses_in_first == 1;
}

Value Binder::Resize(Value value, bool wide, bool is_signed) {
  if (value.wide == wide) return value;
  if (!wide) return Apply(Simd([](uint64_t a) { return uint32_t(a); }), {value});
  if (is_signed) return Apply(Simd([](int32_t a) { return int64_t{a}; }), {value});
  return Apply(Simd([](uint32_t a) { return uint64_t{a}; }), {value});
}

// The address of a frame's variable depends on the depth of the call.
Value Binder::AddressOf(const Operand& operand) {
  Value address = Temporary(true);
  uint64_t within = LocalVariables::Start(operand.value) + operand.offset;
  Emit([=](Warp& w, Mask lanes) {
    w.Fill(address, Regions::Start(kFirstFrame + w.frame().depth) + within, lanes);
  });
  return address;
}

Value Binder::Read(const Operand& operand, const Type& type) {
  bool wide = type.wide();
  switch (operand.kind) {
    case Operand::kRegister:
      Require(operand.offset == 0);
      return Resize(RegisterOf(operand, false), wide, false);
    case Operand::kNegated:
      Require(type.kind == Type::kPredicate);
      return Not(*this, RegisterOf(operand, false));
    case Operand::kInteger:
      Require(!type.is_float() || operand.value == 0);
      [[fallthrough]];
    case Operand::kFloat:
    case Operand::kDouble:
      return Constant(LiteralBits(operand, type), wide);
    case Operand::kVariable:
    case Operand::kFunction: {
      uint64_t address = SymbolAddress(program, operand, false);
      if (!wide && address >> 32) Refuse("takes a 32-bit address outside shared memory");
      return Constant(address, wide);
    }
    case Operand::kLocal:
      Require(wide);
      return AddressOf(operand);
    case Operand::kSpecial:
      return Resize(Special(operand.text), wide, false);
    case Operand::kVector:
      return Read(Items(operand, 1)[0], type);
    default:
      Refuse(Concat("has the operand ", operand.text.substr(operand.kind == Operand::kOther),
                    ", which is not implemented"));
  }
}

Address Binder::ReadAddress(const Operand& operand, Space space) {
  Require(operand.kind == Operand::kAddress && operand.items.size() == 1);
  Operand base = operand.items[0];
  uint64_t offset = std::exchange(base.offset, 0);
  if (base.kind == Operand::kVariable && space == Space::kGeneric) {
    return {space, Constant(SymbolAddress(program, base, true), true), offset};
  }
  return {space, Read(base, space == Space::kShared ? kB32 : kB64), offset};
}

std::optional<Local> Binder::NamedLocal(const Operand& address, uint32_t bytes) const {
  if (address.items.size() != 1 || address.items[0].kind != Operand::kLocal) return std::nullopt;
  const Operand& name = address.items[0];
  Local local = function_->locals[name.value];
  if (name.offset > local.size || bytes > local.size - name.offset) return std::nullopt;
  return Local{uint32_t(local.offset + name.offset), bytes};
}

Passed Binder::Pass(const Operand& operand, bool result) {
  if (operand.kind == Operand::kLocal) return {false, {}, function_->locals[operand.value]};
  Require(!result || operand.kind == Operand::kRegister);
  Value value = operand.kind == Operand::kRegister ? RegisterOf(operand, result)
                : operand.kind == Operand::kFloat  ? Read(operand, kB32)
                                                   : Read(operand, kB64);
  return {true, value, {0, value.wide ? 8u : 4u}};
}

void Binder::Write(const Operand& operand, const Type& type, Value value) {
  if (operand.kind == Operand::kSink) return;
  if (operand.kind == Operand::kVector) return Write(Items(operand, 1)[0], type, value);
  Require(operand.kind == Operand::kRegister && operand.offset == 0);
  value = Resize(value, routine_->registers[operand.value] == 64, type.is_signed());
  Register& r = registers_[operand.value];
  if (value.bank != Value::kFrame && r.definitions == 1 && !r.value) {
    r.value = value;
    return;
  }
  Assign(RegisterOf(operand, true), value);
}

// The step that has just computed a temporary can write to the target instead.
void Binder::Assign(Value target, Value value) {
  auto is_value = [&](Value other) {
    return value.bank == Value::kFrame && other.offset == value.offset;
  };
  if (std::ranges::any_of(temporaries_, is_value) && program.steps.back().kernel &&
      is_value(program.steps.back().result) && program.steps.back().guard == guard_) {
    program.steps.back().result = target;
  } else {
    AddComputation(Copy(value.wide).kernel, target, {value}, Rounding::kNearest);
  }
}

Value Binder::Output(const Operand& operand, const Type& type) {
  if (operand.kind == Operand::kRegister && RegisterOf(operand, true).wide == type.wide()) {
    return RegisterOf(operand, true);
  }
  return deferred_.emplace_back(Deferred{&operand, type, Temporary(type.wide())}).value;
}

Step& Binder::AddStep(Step::Kind kind) {
  Step& step = program.steps.emplace_back();
  step.kind = kind;
  step.guard = guard_;
  step.predicate = predicate_;
  step.place = statement_->place;
  return step;
}

Value Binder::Apply(const Operation& operation, std::initializer_list<Value> sources,
                    Rounding rounding) {
  unsigned wide = operation.wide & 1, bit = 0;
  for (Value source : sources) wide |= source.wide << ++bit;
  Require(wide == operation.wide && std::ssize(sources) == operation.arity);
  auto is_invariant = [](Value source) { return source.bank != Value::kFrame; };
  if (std::ranges::all_of(sources, is_invariant) && rounding == Rounding::kNearest &&
      program.invariant_rows < kMaxInvariantRows) {
    std::array<Value, 4> x;
    std::ranges::copy(sources, x.begin());
    return Invariant(wide & 1, [x, kernel = operation.kernel](Warp& w, Mask lanes, Value result) {
      kernel(w.Get(result), x.data(), w.banks(), lanes);
    });
  }
  Value result = Temporary(wide & 1);
  AddComputation(operation.kernel, result, sources, rounding);
  return result;
}

void Binder::AddComputation(Kernel kernel, Value result, std::initializer_list<Value> sources,
                            Rounding rounding) {
  Step& step = AddStep(rounding == Rounding::kNearest ? Step::kCompute : Step::kRounded);
  step.rounding = rounding;
  step.kernel = kernel;
  step.result = result;
  std::ranges::copy(sources, step.sources);
}

void Binder::Emit(Action action) { AddStep(Step::kAction).action = std::move(action); }

void Binder::EmitBranch(const Operand& label) {
  Require(label.kind == Operand::kLabel);
  AddStep(Step::kBranch).target = label.value;
}

}  // namespace jaxkern::cpu
