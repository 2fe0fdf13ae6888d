// The loop that executes steps, and the paths, calls and meetings of a warp.
#include "cpu/warp.h"

#include <algorithm>
#include <cstring>

#ifdef __SSE2__
#include <emmintrin.h>
#endif

#include "cpu/block.h"
#include "cpu/rounding.h"
#include "fail.h"

namespace jaxkern::cpu {
namespace {

constexpr uint32_t kSpinsBeforeYield = 16;

constexpr size_t kMaxStackBytes = 64 << 20;

size_t FrameBytes(const Function& function) {
  return function.rows * sizeof(Row) + size_t{function.local_bytes} * kLanes;
}

Mask TrueLanes(const uint32_t* predicate) {
#ifdef __SSE2__
  // Every branch waits for this, and it has half the latency of the portable form.
  auto half = [](const __m128i* p) -> Mask {
    return _mm_movemask_epi8(
        _mm_packs_epi16(_mm_packs_epi32(p[0], p[1]), _mm_packs_epi32(p[2], p[3])));
  };
  const auto* quads = reinterpret_cast<const __m128i*>(predicate);
  return half(quads) | half(quads + 4) << 16;
#else
  return Where([&](int i) { return predicate[i] != 0; });
#endif
}

std::string Hex(Mask lanes) { return Concat(std::hex, "0x", lanes); }

}  // namespace

bool HasWideVectors() {
#ifdef __x86_64__
  return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
         __builtin_cpu_supports("bmi2");
#else
  return false;
#endif
}

Warp::Warp(Block& block, uint32_t index) : block(block), index(index) {
  const Program& program = block.launch.program;

  steps_ = program.steps.data();
  end_ = steps_ + program.steps.size();
  banks_[Value::kConstant] =
      reinterpret_cast<std::byte*>(const_cast<Row*>(program.constants.data()));
}

void Warp::Start() {
  const Program& program = block.launch.program;
  const Function& kernel = program.functions[0];
  uint32_t threads = block.launch.Threads() - index * kLanes;
  alive_ = threads >= kLanes ? kAllLanes : (Mask{1} << threads) - 1;
  step_ = steps_;
  frame_ = nullptr;
  polled_ = false;
  spins_ = 0;
  Frame* frame = NewFrame(kernel, 0);
  frame->lanes = alive_;
  Add({alive_, steps_ + kernel.starts[0], frame});
  if (invariants_.size() == program.invariant_rows) return;
  invariants_.resize(program.invariant_rows);
  banks_[Value::kInvariant] = reinterpret_cast<std::byte*>(invariants_.data());
  Enter(frame);
  for (const Action& action : program.prologue) action(*this, kAllLanes);
}

// Makes the deepest and then lowest path the running one, with all that are at the same step.
inline bool Warp::Pick() {
  const Path* best = nullptr;
  for (const Path& path : Paths()) {
    if (path.state != Path::kReady) continue;
    if (!best || path.frame->depth > best->frame->depth ||
        (path.frame->depth == best->frame->depth && path.next < best->next)) {
      best = &path;
    }
  }
  if (!best) return false;
  Enter(best->frame);
  step_ = best->next;
  stop_ = end_;
  if (path_count_ == 1) {
    active_ = best->lanes;
    path_count_ = 0;
    return true;
  }
  active_ = 0;
  for (size_t i = path_count_; i-- > 0;) {
    Path& path = paths_[i];
    if (path.state != Path::kReady || path.frame != frame_) continue;
    if (path.next == step_) {
      active_ |= path.lanes;
      path = paths_[--path_count_];
    } else {
      stop_ = std::min(stop_, path.next);
    }
  }
  return true;
}

void Warp::Enter(Frame* frame) {
  frame_ = frame;
  banks_[Value::kFrame] = reinterpret_cast<std::byte*>(frame->registers.data());
}

bool Warp::TakeTurns(std::span<Warp> warps) {
  static const auto execute = Fast<&Warp::Execute>();
  return execute(warps);
}

bool Warp::Execute(std::span<Warp> warps) {
  bool ran = false;
  for (Warp& warp : warps) {
    for (Path& path : warp.Paths()) {
      if (path.state == Path::kYielded) path.state = Path::kReady;
    }
    for (; warp.Pick(); ran = true) warp.RunPath();
  }
  return ran;
}

// Lanes that are not in the frame have nothing to lose, so the whole register may be written.
inline void Warp::Compute(const Step& step, Mask lanes) {
  bool whole = lanes == frame_->lanes;
  if (step.kind == Step::kRounded) SetRounding(step.rounding);
  step.kernel(whole ? Get<void>(step.result) : scratch_, step.sources, banks_, lanes);
  if (step.kind == Step::kRounded) SetRounding(Rounding::kNearest);
  if (whole) return;
  if (step.result.wide) {
    Set(step.result, reinterpret_cast<uint64_t*>(scratch_), lanes);
  } else {
    Set(step.result, reinterpret_cast<uint32_t*>(scratch_), lanes);
  }
}

// Runs the active path until it ends, parts or reaches another.
inline void Warp::RunPath() {
  const Step* next = step_;
  while (next < stop_) {
    Mask lanes = active_;
    if (next->run && lanes == frame_->lanes) {
      // With all of the frame's lanes here, there is no other path to stop for.
      for (const Step* end = next + next->run; next != end; ++next) {
        next->kernel(Get(next->result), next->sources, banks_, lanes);
      }
    }
    const Step& step = *next++;
    if (step.guard != Step::kAlways) {
      Mask holds = TrueLanes(Get(step.predicate));
      lanes &= step.guard == Step::kIf ? holds : ~holds;
      if (!lanes) continue;
    }
    step_ = &step;
    if (step.kind == Step::kAction) {
      step.action(*this, lanes);
    } else if (step.kind != Step::kBranch) {
      Compute(step, lanes);
    } else if (lanes != active_ || (steps_ + step.target <= &step && polled_)) {
      Jump(lanes, step.target);
    } else {
      next = steps_ + step.target;
      if (next <= &step) block.Tick(*this, lanes);
    }
  }
  if (active_) Add({active_, next, frame_});
}

// Whether a path that goes round a loop should let the others run.
bool Warp::Loop() {
  if (!std::exchange(polled_, false) || ++spins_ < kSpinsBeforeYield) return false;
  spins_ = 0;
  return true;
}

[[gnu::noinline]] void Warp::Jump(Mask lanes, uint32_t step) {
  Path path{lanes, steps_ + step, frame_};
  if (path.next <= step_) {
    block.Tick(*this, lanes);
    if (Loop()) path.state = Path::kYielded;
  }
  Add(path);
  Leave(lanes);
}

Frame* Warp::NewFrame(const Function& function, int lane) {
  uint32_t depth = frame_ ? frame_->depth + 1 : 0;
  stack_bytes_ += FrameBytes(function);
  if (depth > kMaxDepth || stack_bytes_ > kMaxStackBytes) {
    Fault(lane, Concat("stack overflow, ", depth, " calls deep. The limits are ", kMaxDepth,
                       " calls and ", kMaxStackBytes / kLanes, " bytes for each thread."));
  }
  if (free_frames_.empty()) free_frames_.push_back(frames_.emplace_back(new Frame).get());
  Frame* frame = free_frames_.back();
  free_frames_.pop_back();
  frame->function = &function;
  frame->caller = frame_;
  frame->call = step_;
  frame->depth = depth;
  frame->lanes = 0;
  frame->registers.resize(function.rows);
  Poison(frame->registers.data(), function.rows * sizeof(Row));
  frame->local.resize(size_t{function.local_bytes} * kLanes);
  Poison(frame->local.data(), frame->local.size());
  return frame;
}

void Warp::Vacate(Frame* frame, Mask lanes) {
  frame->lanes &= ~lanes;
  if (frame->lanes) return;
  if (frame->caller) std::erase(frame->caller->callees, frame);
  stack_bytes_ -= FrameBytes(*frame->function);
  free_frames_.push_back(frame);
}

char* Warp::Bytes(const Frame& frame, const Passed& passed, int lane) const {
  if (!passed.in_register) {
    size_t offset = size_t{frame.function->local_bytes} * lane + passed.local.offset;
    return const_cast<char*>(frame.local.data()) + offset;
  }
  const void* base = frame.registers.data();
  if (passed.value.bank != Value::kFrame) base = banks_[passed.value.bank];
  return static_cast<char*>(const_cast<void*>(base)) + passed.value.offset +
         lane * (passed.value.wide ? 8 : 4);
}

void Warp::Pass(Mask lanes, const Frame& from, const std::vector<Passed>& sources, const Frame& to,
                const std::vector<Passed>& targets) const {
  for (size_t i = 0; i < std::min(sources.size(), targets.size()); ++i) {
    size_t size = std::min(sources[i].local.size, targets[i].local.size);
    for (int lane : Each(lanes)) {
      std::copy_n(Bytes(from, sources[i], lane), size, Bytes(to, targets[i], lane));
    }
  }
}

void Warp::Call(Mask lanes, const Function& callee, const std::vector<Passed>& results,
                const std::vector<Passed>& arguments) {
  block.Tick(*this, lanes);
  // Lanes that come late join the frame of those before them, so that their paths can merge.
  auto joined = std::ranges::find_if(frame_->callees, [&](const Frame* frame) {
    return frame->call == step_ && frame->function == &callee;
  });
  Frame* frame = joined != frame_->callees.end()
                     ? *joined
                     : frame_->callees.emplace_back(NewFrame(callee, First(lanes)));
  frame->lanes |= lanes;
  frame->results = &results;
  Pass(lanes, *frame_, arguments, *frame, callee.parameters);
  Add({lanes, steps_ + callee.starts[0], frame});
  Leave(lanes);
}

void Warp::Return(Mask lanes) {
  if (!frame_->caller) return Exit(lanes);
  Pass(lanes, *frame_, frame_->function->results, *frame_->caller, *frame_->results);
  Add({lanes, frame_->call + 1, frame_->caller});
  Vacate(frame_, lanes);
  Leave(lanes);
}

void Warp::Exit(Mask lanes) {
  for (Frame* frame = frame_; frame; frame = frame->caller) Vacate(frame, lanes);
  alive_ &= ~lanes;
  Leave(lanes);
  // Threads that have exited count as arrived.
  for (size_t i = 0; i < path_count_; ++i) {
    if (paths_[i].state == Path::kMeeting) TryMeeting(*paths_[i].meeting, paths_[i].members);
  }
  if (!alive_) block.Retire();
}

void Warp::Meet(Mask lanes, const Meeting& meeting) {
  const uint32_t* masks = Get(meeting.members);
  while (lanes) {
    Mask members = masks[First(lanes)], group = lanes;
    if (meeting.members.bank != Value::kConstant) {
      group &= Where([&](int i) { return masks[i] == members; });
    }
    lanes &= ~group;
    if (group & ~members) {
      int lane = First(group & ~members);
      Fault(lane, Concat("lane ", lane, " executes ", meeting.name, " with the mask ", Hex(members),
                         ", which leaves it out. Only the lanes in the mask may execute it."));
    }
    Meeting::Exchange exchange{{}, outcome_};
    for (size_t i = 0; i < meeting.inputs.size(); ++i) exchange.in[i] = Get(meeting.inputs[i]);
    if (members & alive_ & ~group) {
      for (size_t i = 0; i < meeting.inputs.size(); ++i) Blend(deposits_[i], exchange.in[i], group);
      Add({group, step_ + 1, frame_, Path::kMeeting, &meeting, members});
      Leave(group);
      TryMeeting(meeting, members);
    } else if (!meeting.complete(*this, group, exchange)) {
      Hold(group, meeting);
    } else if (meeting.output && group == kAllLanes) {
      std::memcpy(Get(*meeting.output), outcome_, sizeof outcome_);
    } else if (meeting.output) {
      Set(*meeting.output, outcome_, group);
    }
  }
}

void Warp::TryMeeting(const Meeting& meeting, Mask members) {
  auto attends = [&](const Path& path) {
    return path.state == Path::kMeeting && path.members == members &&
           path.meeting->name == meeting.name;
  };
  Mask arrived = 0;
  for (const Path& path : Paths()) arrived |= attends(path) ? path.lanes : 0;
  if (members & alive_ & ~arrived) return;
  for (const Path& path : Paths()) {
    if (attends(path) && meeting.aligned && path.meeting != &meeting) {
      FaultAt(path, Concat("the threads of a warp wait at different ", meeting.name,
                           " instructions. All of them must come to the same one: move it out of "
                           "the branch."));
    }
  }
  bool done =
      meeting.complete(*this, arrived, {{deposits_[0], deposits_[1], deposits_[2]}, outcome_});
  for (Path& path : Paths()) {
    if (!attends(path)) continue;
    path.state = done ? Path::kReady : Path::kHeld;
    if (!done || !path.meeting->output) continue;
    char* output = Bytes(*path.frame, {true, *path.meeting->output, {}}, 0);
    Blend(reinterpret_cast<uint32_t*>(output), outcome_, path.lanes);
  }
}

uint32_t Warp::PlaceOf(const Step* step, const Frame* frame) const {
  for (; !step->place && frame && frame->caller; frame = frame->caller) step = frame->call;
  return step->place;
}

void Warp::Fault(int lane, const std::string& message) const {
  block.Fault(Thread(lane), place(), message);
}

void Warp::FaultAt(const Path& path, const std::string& message) const {
  block.Fault(Thread(First(path.lanes)), PlaceOf(path.next - 1, path.frame), message);
}

}  // namespace jaxkern::cpu
