// Finds this device's part of an open batch.
#include "open_batch.h"

#include <algorithm>

namespace jaxkern {
namespace {

int64_t SizeOn(ffi::AnyBuffer buffer, size_t level) {
  CheckIntact(level + 2 < buffer.dimensions().size());
  return buffer.dimensions()[level + 1];
}

ffi::AnyBuffer Operand(ffi::RemainingArgs operands, int64_t index) {
  CheckIntact(size_t(index) < operands.size());
  return operands.get<ffi::AnyBuffer>(index).value();
}

}  // namespace

ffi::AnyBuffer Place::In(ffi::RemainingArgs operands, ffi::RemainingRets results) const {
  if (!is_result) return Operand(operands, index);
  CheckIntact(size_t(index) < results.size());
  return *results.get<ffi::AnyBuffer>(index).value();
}

OpenBatch::OpenBatch(Reader& in) {
  levels_ = in.List([&] {
    return Level{{in.Bool(), in.Int()}, in.Int(), in.Int(), in.List([&] { return in.Int(1); })};
  });
  if (in.Bool()) marks_ = in.Int();
  aliases_ = in.List([&] { return Alias{in.Int(), in.Int()}; });
  CheckIntact(!levels_.empty());
}

OpenBatch::Sizes OpenBatch::Room(ffi::RemainingArgs operands, ffi::RemainingRets results) const {
  Sizes room;
  for (const Level& level : levels_) {
    room.push_back(SizeOn(level.whole.In(operands, results), room.size()));
  }
  return room;
}

OpenBatch::Sizes OpenBatch::Real(Sizes room, ffi::RemainingArgs operands,
                                 const Transfers& transfers) const {
  bool may_be_padded = false;
  for (size_t i = 0; i < levels(); ++i) {
    may_be_padded |= !levels_[i].size || std::ranges::count(levels_[i].uneven, room[i]);
  }
  if (!marks_ || !may_be_padded || std::ranges::count(room, 0)) return room;

  ffi::AnyBuffer marks = Operand(operands, *marks_);
  std::vector<int32_t> first(levels());
  CheckIntact(sizeof(int32_t) * levels() <= marks.size_bytes());
  transfers.ReadBack(first.data(), marks.untyped_data(), sizeof(int32_t) * levels());
  for (size_t i = 0; i < levels(); ++i) {
    const Level& level = levels_[i];
    int64_t left = first[i];  // In padding, XLA counts on or puts zeros.
    if (left > 0 && level.size > level.marks) {
      int64_t shard = (level.marks - left) / SizeOn(marks, i);
      left = level.size - shard * room[i];
    }
    room[i] = std::clamp<int64_t>(left, 0, room[i]);
  }
  return room;
}

OpenBatch::Sizes OpenBatch::Strides(ffi::AnyBuffer buffer, Sizes traced) const {
  if (std::ranges::all_of(traced, [](int64_t stride) { return !stride; })) return traced;
  int64_t step = buffer.size_bytes();
  for (size_t i = 0; i < levels(); ++i) {
    CheckIntact(SizeOn(buffer, i) > 0);
    step /= SizeOn(buffer, i);
    if (traced[i]) traced[i] = step;
  }
  return traced;
}

void OpenBatch::Start(ffi::RemainingArgs operands, ffi::RemainingRets results,
                      const Transfers& transfers) const {
  for (const Alias& alias : aliases_) {
    ffi::AnyBuffer from = Operand(operands, alias.operand);
    ffi::AnyBuffer to = Place{true, alias.result}.In(operands, results);
    CheckIntact(from.size_bytes() == to.size_bytes());
    if (from.untyped_data() != to.untyped_data() && to.size_bytes()) {
      transfers.Copy(to.untyped_data(), from.untyped_data(), to.size_bytes());
    }
  }
}

}  // namespace jaxkern
