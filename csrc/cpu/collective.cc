// Shuffles, votes, matches and reductions between the lanes of a warp.
#include <algorithm>

#include "cpu/binder.h"
#include "cpu/block.h"
#include "fail.h"

namespace jaxkern::cpu {
namespace {

using Exchange = Meeting::Exchange;

// Emits a meeting whose mask is the last operand. `compute` gives a value and a predicate.
template <class Compute>
void EmitMeeting(Binder& b, std::string name, std::vector<Value> inputs, Compute compute) {
  b.NeedOne({"sync"});
  Meeting meeting{std::move(name),
                  b.Read(b.size() - 1, kB32),
                  false,
                  std::move(inputs),
                  {},
                  [=](Warp& w, Mask lanes, Exchange& x) {
                    w.block.races.Meet(w, lanes);
                    compute(lanes, x);
                    return true;
                  }};
  const Operand& target = b[0];
  b.Require(target.kind != Operand::kPair || target.items.size() == 2);
  for (const Operand& item : target.kind == Operand::kPair ? target.items : std::span(&target, 1)) {
    meeting.outputs.push_back(b.Output(item, kB32));
  }
  b.Emit([=](Warp& w, Mask lanes) { w.Meet(lanes, meeting); });
}

enum Direction { kUp, kDown, kButterfly, kIndex };

// What a lane reads from one that takes no part is undefined, so it is poison.
template <Direction kDirection>
void Shuffle(Mask lanes, Exchange& x) {
  alignas(64) int32_t sources[kLanes];
  for (int32_t lane = 0; lane < kLanes; ++lane) {
    int32_t by = x.in[1][lane] & 31, segment = x.in[2][lane] >> 8 & 31;
    int32_t limit = (lane & segment) | (x.in[2][lane] & 31 & ~segment);
    int32_t source = kDirection == kUp          ? lane - by
                     : kDirection == kDown      ? lane + by
                     : kDirection == kButterfly ? lane ^ by
                                                : (lane & segment) | (by & ~segment);
    bool inside = kDirection == kUp ? source >= limit : source <= limit;
    sources[lane] = inside ? source : lane;
    x.out[1][lane] = ToLane(inside);
  }
  for (int lane = 0; lane < kLanes; ++lane) x.out[0][lane] = x.in[0][sources[lane]];
  if (lanes == kAllLanes) return;
  for (int lane : Each(lanes)) {
    if (!(lanes >> sources[lane] & 1)) x.out[0][lane] = kPoison;
  }
}

void BindShuffle(Binder& b) {
  const std::array shuffles = {Fast<&Shuffle<kUp>>(), Fast<&Shuffle<kDown>>(),
                               Fast<&Shuffle<kButterfly>>(), Fast<&Shuffle<kIndex>>()};
  constexpr const char* kNames[] = {"__shfl_up_sync", "__shfl_down_sync", "__shfl_xor_sync",
                                    "__shfl_sync"};
  int direction = b.NeedOne({"up", "down", "bfly", "idx"});
  Type type = b.TakeType({"b32"});
  b.Require(b.size() == 5);
  EmitMeeting(b, kNames[direction], {b.Read(1, type), b.Read(2, type), b.Read(3, type)},
              shuffles[direction]);
}

void BindVote(Binder& b) {
  constexpr const char* kNames[] = {"__ballot_sync", "__all_sync", "__any_sync", "__uni_sync"};
  int mode = b.NeedOne({"ballot", "all", "any", "uni"});
  b.TakeType({mode ? "pred" : "b32"});
  EmitMeeting(b, kNames[mode], {b.Read(1, kPred)}, [=](Mask lanes, Exchange& x) {
    Mask votes = lanes & Where([&](int i) { return x.in[0][i] != 0; });
    bool all = votes == lanes, any = votes != 0;
    x.out[0].fill(mode == 0 ? votes : ToLane(mode == 1 ? all : mode == 2 ? any : all || !any));
  });
}

void BindMatch(Binder& b) {
  bool all = b.NeedOne({"any", "all"});
  Type type = b.TakeType({"b32", "b64"});
  Value value = b.Read(1, type);
  std::vector<Value> halves = {value, value};
  if (type.wide()) {
    halves = {b.Apply(Scalar([](uint64_t v) { return uint32_t(v); }), {value}),
              b.Apply(Scalar([](uint64_t v) { return uint32_t(v >> 32); }), {value})};
  }
  EmitMeeting(
      b, all ? "__match_all_sync" : "__match_any_sync", halves, [=](Mask lanes, Exchange& x) {
        for (int lane : Each(lanes)) {
          Mask same = lanes & Where([&](int i) {
                        return (x.in[0][i] == x.in[0][lane]) & (x.in[1][i] == x.in[1][lane]);
                      });
          x.out[0][lane] = all && same != lanes ? 0 : same;
          x.out[1][lane] = ToLane(same == lanes);
        }
      });
}

void BindReduce(Binder& b) {
  constexpr const char* kNames[] = {"add", "min", "max", "and", "or", "xor"};
  int operation = b.NeedOne({"add", "min", "max", "and", "or", "xor"});
  Type type = b.TakeType({"u32", "s32", "b32"});
  uint32_t flip = type.is_signed() ? 1u << 31 : 0;
  EmitMeeting(b, Concat("__reduce_", kNames[operation], "_sync"), {b.Read(1, type)},
              [=](Mask lanes, Exchange& x) {
                uint32_t total = x.in[0][First(lanes)];
                for (int lane : Each(lanes & (lanes - 1))) {
                  uint32_t v = x.in[0][lane];
                  bool less = (v ^ flip) < (total ^ flip);
                  const uint32_t results[] = {total + v, less ? v : total, less ? total : v,
                                              total & v, total | v,        total ^ v};
                  total = results[operation];
                }
                x.out[0].fill(total);
              });
}

void BindElect(Binder& b) {
  EmitMeeting(b, "elect.sync", {}, [](Mask lanes, Exchange& x) {
    x.out[0].fill(First(lanes));
    x.out[1].fill(0);
    x.out[1][First(lanes)] = ToLane(true);
  });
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
                    w.block.races.Meet(w, lanes);
                    return true;
                  }};
  b.Emit([=](Warp& w, Mask lanes) { w.Meet(lanes, meeting); });
}

Rules CollectiveRules() {
  return {{"shfl", BindShuffle}, {"vote", BindVote},   {"match", BindMatch},
          {"redux", BindReduce}, {"elect", BindElect}, {"activemask", BindActiveMask}};
}

}  // namespace jaxkern::cpu
