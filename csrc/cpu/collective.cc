// Shuffles, votes, matches and reductions between the lanes of a warp.
#include <algorithm>

#include "cpu/binder.h"
#include "cpu/block.h"
#include "fail.h"

namespace jaxkern::cpu {
namespace {

using Exchange = const Meeting::Exchange;

// The first operand is a value, and perhaps a predicate after it.
const Operand& Result(Binder& b) { return b[0].items.size() == 2 ? b[0].items[0] : b[0]; }
const Operand* Flag(Binder& b) { return b[0].items.size() == 2 ? &b[0].items[1] : nullptr; }

// Emits a meeting whose mask is the last operand.
template <class Compute>
void EmitMeeting(Binder& b, std::string name, Value output, std::vector<Value> inputs,
                 Compute compute) {
  b.NeedOne({"sync"});
  Meeting meeting{std::move(name),
                  b.Read(b.size() - 1, kB32),
                  false,
                  std::move(inputs),
                  output,
                  [=](Warp& w, Mask lanes, Exchange& x) {
                    w.block.races.order.Meet(w, lanes);
                    compute(lanes, x);
                    return true;
                  }};
  b.Emit([=](Warp& w, Mask lanes) { w.Meet(lanes, meeting); });
}

enum Direction { kUp, kDown, kButterfly, kIndex };

// The lane to read, plus 32 where that is the lane itself because its source is out of range.
template <Direction kDirection>
Operation SourceLane() {
  return Simd([](int32_t lane, int32_t by, int32_t control) {
    int32_t segment = control >> 8 & 31, limit = (lane & segment) | (control & 31 & ~segment);
    by &= 31;
    int32_t source = kDirection == kUp          ? lane - by
                     : kDirection == kDown      ? lane + by
                     : kDirection == kButterfly ? lane ^ by
                                                : (lane & segment) | (by & ~segment);
    return (kDirection == kUp ? source >= limit : source <= limit) ? source : lane + kLanes;
  });
}

// What a lane reads from one that takes no part is undefined. GPUs give zero, and widely copied
// reductions rely on that.
void Shuffle(Mask lanes, Exchange& x) {
  const uint32_t *values = x.in[0], *sources = x.in[1];
  uint32_t* __restrict out = x.out;
#pragma GCC unroll 8
  for (int lane = 0; lane < kLanes; ++lane) out[lane] = values[sources[lane] % kLanes];
  for (int lane : Each(lanes == kAllLanes ? 0 : lanes)) {
    if (!(lanes >> sources[lane] % kLanes & 1)) out[lane] = 0;
  }
}

void BindShuffle(Binder& b) {
  const Operation kSources[] = {SourceLane<kUp>(), SourceLane<kDown>(), SourceLane<kButterfly>(),
                                SourceLane<kIndex>()};
  constexpr const char* kNames[] = {"__shfl_up_sync", "__shfl_down_sync", "__shfl_xor_sync",
                                    "__shfl_sync"};
  int direction = b.NeedOne({"up", "down", "bfly", "idx"});
  Type type = b.TakeType({"b32"});
  b.Require(b.size() == 5);
  Value source =
      b.Apply(kSources[direction], {b.Special("%laneid"), b.Read(2, type), b.Read(3, type)});
  EmitMeeting(b, kNames[direction], b.Output(Result(b), type), {b.Read(1, type), source}, Shuffle);
  if (Flag(b) && !b.IsUnused(*Flag(b))) {
    b.Write(*Flag(b), kPred, b.Apply(Simd([](int32_t lane) { return lane < kLanes; }), {source}));
  }
}

void BindVote(Binder& b) {
  constexpr const char* kNames[] = {"__ballot_sync", "__all_sync", "__any_sync", "__uni_sync"};
  int mode = b.NeedOne({"ballot", "all", "any", "uni"});
  Value output = b.Output(b[0], b.TakeType({mode ? "pred" : "b32"}));
  EmitMeeting(b, kNames[mode], output, {b.Read(1, kPred)}, [=](Mask lanes, Exchange& x) {
    Mask votes = lanes & Where([&](int i) { return x.in[0][i] != 0; });
    bool all = votes == lanes, any = votes != 0;
    std::fill_n(x.out, kLanes,
                mode == 0 ? votes
                          : ToLane(mode == 1   ? all
                                   : mode == 2 ? any
                                               : all || !any));
  });
}

void BindMatch(Binder& b) {
  bool all = b.NeedOne({"any", "all"});
  Type type = b.TakeType({"b32", "b64"});
  Value value = b.Read(1, type), output = b.Temporary(false);
  std::vector<Value> halves = {value, value};
  if (type.wide()) {
    halves = {b.Apply(Scalar([](uint64_t v) { return uint32_t(v); }), {value}),
              b.Apply(Scalar([](uint64_t v) { return uint32_t(v >> 32); }), {value})};
  }
  const char* name = all ? "__match_all_sync" : "__match_any_sync";
  EmitMeeting(b, name, output, halves, [=](Mask lanes, Exchange& x) {
    for (int lane : Each(lanes)) {
      Mask same = lanes & Where([&](int i) {
                    return (x.in[0][i] == x.in[0][lane]) & (x.in[1][i] == x.in[1][lane]);
                  });
      x.out[lane] = all && same != lanes ? 0 : same;
    }
  });
  if (Flag(b)) b.Write(*Flag(b), kPred, b.Apply(Scalar([](bool any) { return any; }), {output}));
  b.Write(Result(b), kB32, output);
}

void BindReduce(Binder& b) {
  constexpr const char* kNames[] = {"add", "min", "max", "and", "or", "xor"};
  int operation = b.NeedOne({"add", "min", "max", "and", "or", "xor"});
  Type type = b.TakeType({"u32", "s32", "b32"});
  uint32_t flip = type.is_signed() ? 1u << 31 : 0;
  auto reduce = [=](Mask lanes, Exchange& x) {
    uint32_t total = x.in[0][First(lanes)];
    for (int lane : Each(lanes & (lanes - 1))) {
      uint32_t v = x.in[0][lane];
      bool less = (v ^ flip) < (total ^ flip);
      const uint32_t results[] = {total + v, less ? v : total, less ? total : v,
                                  total & v, total | v,        total ^ v};
      total = results[operation];
    }
    std::fill_n(x.out, kLanes, total);
  };
  EmitMeeting(b, Concat("__reduce_", kNames[operation], "_sync"), b.Output(b[0], type),
              {b.Read(1, type)}, reduce);
}

void BindElect(Binder& b) {
  Value leader = b.Temporary(false);
  b.Require(Flag(b));
  EmitMeeting(b, "elect.sync", leader, {},
              [](Mask lanes, Exchange& x) { std::fill_n(x.out, kLanes, First(lanes)); });
  Operation equal = Scalar([](uint32_t x, uint32_t y) { return x == y; });
  b.Write(*Flag(b), kPred, b.Apply(equal, {leader, b.Special("%laneid")}));
  b.Write(Result(b), kB32, leader);
}

void BindActiveMask(Binder& b) {
  Value result = b.Output(b[0], b.TakeType({"b32"}));
  b.Emit([=](Warp& w, Mask lanes) { w.Fill(result, lanes, lanes); });
}

}  // namespace

void EmitConvergence(Binder& b) {
  b.NeedOne({"sync"});
  b.Take("aligned");
  Meeting meeting{std::string(b.opcode()),
                  b.Constant(kAllLanes),
                  true,
                  {},
                  {},
                  [](Warp& w, Mask lanes, Exchange&) {
                    w.block.races.order.Meet(w, lanes);
                    return true;
                  }};
  b.Emit([=](Warp& w, Mask lanes) { w.Meet(lanes, meeting); });
}

Rules CollectiveRules() {
  return {{"shfl", BindShuffle}, {"vote", BindVote},   {"match", BindMatch},
          {"redux", BindReduce}, {"elect", BindElect}, {"activemask", BindActiveMask}};
}

}  // namespace jaxkern::cpu
