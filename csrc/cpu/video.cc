// The video instructions, on one, two or four integers in a register, without selectors.
#include <algorithm>

#include "cpu/binder.h"

namespace jaxkern::cpu {
namespace {

enum Kind : uint32_t {
  kAdd,
  kSub,
  kDistance,
  kMin,
  kMax,
  kAverage,
  kShiftLeft,
  kShiftRight,
  kCompare
};
enum Merge : uint32_t { kNone, kSum, kLeast, kGreatest };

struct Form {
  uint32_t kind : 4, count : 3, signed_result : 1, signed_left : 1, signed_right : 1;
  uint32_t saturates : 1, merge : 2, wraps : 1, unused : 15;
  uint32_t passing : 3;  // the outcomes of a comparison that give 1: less, equal and greater
};

int64_t Combine(Form form, int64_t x, int64_t y) {
  int64_t shift = form.wraps ? y & 31 : std::min<uint64_t>(y, 32);
  const int64_t results[] = {
      x + y,          x - y,          std::abs(x - y),
      std::min(x, y), std::max(x, y), (x + y + (x + y >= 0)) >> 1,
      x << shift,     x >> shift,     form.passing >> ((x >= y) + (x > y)) & 1};
  return results[form.kind];
}

uint32_t Compute(uint32_t left, uint32_t right, uint32_t addend, Form form) {
  int bits = 32 / form.count;
  int64_t mask = (int64_t{1} << bits) - 1, lowest = form.signed_result ? ~(mask >> 1) : 0;
  uint32_t result = form.merge == kSum ? addend : 0;
  for (int at = 0; at < 32; at += bits) {
    auto field = [&](uint32_t word, bool is_signed) {
      int64_t value = word >> at & mask;
      return is_signed && value > mask >> 1 ? value | ~mask : value;
    };
    int64_t value = Combine(form, field(left, form.signed_left), field(right, form.signed_right));
    if (form.saturates) value = std::clamp(value, lowest, lowest + mask);
    if (form.merge > kSum) {
      int64_t other = field(addend, form.signed_result);
      return form.merge == kLeast ? std::min(value, other) : std::max(value, other);
    }
    result += form.merge == kSum ? value : (value & mask) << at;
  }
  return result;
}

template <Kind kKind>
void BindVideo(Binder& b) {
  Form form{};
  form.kind = kKind;
  form.count = b.opcode().ends_with('4') ? 4 : b.opcode().ends_with('2') ? 2 : 1;
  form.signed_result = kKind != kCompare && b.TakeType({"u32", "s32"}).is_signed();
  form.signed_left = b.TakeType({"u32", "s32"}).is_signed();
  form.signed_right = b.TakeType({"u32", "s32"}).is_signed();
  form.saturates = kKind != kShiftLeft && b.Take("sat");
  // Against the manual, the GPU lets this one sum wrap.
  if (kKind == kAdd && form.count == 1 &&
      !(form.signed_result | form.signed_left | form.signed_right)) {
    form.saturates = false;
  }
  if (kKind == kCompare) form.passing = 1 + b.NeedOne({"lt", "eq", "le", "gt", "ne", "ge"});
  form.merge = 1 + b.TakeOne({"add", "min", "max"});
  // Where a result overflows before .min or .max, the GPU does not do as the manual says.
  b.Require(form.merge <= kSum || (form.count == 1 && kKind >= kDistance && kKind <= kMax));
  form.wraps = (kKind == kShiftLeft || kKind == kShiftRight) && b.NeedOne({"clamp", "wrap"});
  Value addend = form.merge != kNone || form.count > 1 ? b.Read(3, kB32) : b.Constant(0);
  Operation video = Scalar([](uint32_t x, uint32_t y, uint32_t z, uint32_t how) {
    return Compute(x, y, z, std::bit_cast<Form>(how));
  });
  b.Write(kB32, b.Apply(video, {b.Read(1, kB32), b.Read(2, kB32), addend,
                                b.Constant(std::bit_cast<uint32_t>(form))}));
}

}  // namespace

Rules VideoRules() {
  Rules rules = {{"vshl", BindVideo<kShiftLeft>}, {"vshr", BindVideo<kShiftRight>}};
  auto add = [&](Binder::Names names, Rule rule) {
    for (std::string_view name : names) rules[name] = rule;
  };
  add({"vadd", "vadd2", "vadd4"}, BindVideo<kAdd>);
  add({"vsub", "vsub2", "vsub4"}, BindVideo<kSub>);
  add({"vabsdiff", "vabsdiff2", "vabsdiff4"}, BindVideo<kDistance>);
  add({"vmin", "vmin2", "vmin4"}, BindVideo<kMin>);
  add({"vmax", "vmax2", "vmax4"}, BindVideo<kMax>);
  add({"vset", "vset2", "vset4"}, BindVideo<kCompare>);
  add({"vavrg2", "vavrg4"}, BindVideo<kAverage>);
  return rules;
}

}  // namespace jaxkern::cpu
