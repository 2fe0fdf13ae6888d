// A warp: 32 threads that run together until a branch parts them. Of the paths that can run,
// the one at the lowest step goes first, which brings them together again.
#pragma once

#include <memory>
#include <optional>
#include <span>

#include "cpu/memory.h"

namespace jaxkern::cpu {

class Block;

// The registers and local memory of one call, for the lanes that are inside it.
struct Frame {
  const Function* function;
  Frame* caller;
  const Step* call;                    // in the caller
  const std::vector<Passed>* results;  // in the caller
  uint32_t depth;
  Mask lanes;
  std::vector<Frame*> callees;
  std::vector<Row> registers;
  std::vector<char> local;
};

// An instruction that lanes execute together, perhaps from several places in the code.
struct Meeting {
  // The lanes of each input, and of the output.
  struct Exchange {
    const uint32_t* in[3];
    uint32_t* out;
  };

  std::string name;  // only meetings of the same name meet
  Value members;
  bool aligned = false;  // all members must come to this very instruction
  std::vector<Value> inputs;
  std::optional<Value> output;
  // Runs when all have come. It returns false if they must go on waiting, for `Warp::Release`.
  std::function<bool(Warp&, Mask, const Exchange&)> complete;
};

// Lanes that are at the same step of the same frame.
struct Path {
  enum State { kReady, kYielded, kMeeting, kHeld };

  Mask lanes;
  const Step* next;
  Frame* frame;
  State state = kReady;
  const Meeting* meeting = nullptr;
  Mask members = 0;
};

class Warp {
 public:
  Warp(Block& block, uint32_t index);

  void Start();
  // Runs each warp until its lanes have exited, wait or have yielded. Returns whether any ran.
  static bool TakeTurns(std::span<Warp> warps);

  template <class T = uint32_t>
  T* Get(Value value) const {
    return reinterpret_cast<T*>(banks_[value.bank] + value.offset);
  }
  template <class T>
  void Set(Value value, const T* from, Mask lanes) const {
    Blend(Get<T>(value), from, lanes);
  }
  template <class T>
  void Fill(Value value, T bits, Mask lanes) const {
    T* to = Get<T>(value);
    if (lanes == frame_->lanes) {
      for (int i = 0; i < kLanes; ++i) to[i] = bits;
    } else {
      for (int lane : Each(lanes)) to[lane] = bits;
    }
  }
  // The bytes that one lane passes.
  char* Bytes(const Frame& frame, const Passed& passed, int lane) const;

  // These take lanes off the running path.
  void Jump(Mask lanes, uint32_t step);
  void Call(Mask lanes, const Function& callee, const std::vector<Passed>& results,
            const std::vector<Passed>& arguments);
  void Return(Mask lanes);
  void Exit(Mask lanes);
  void Meet(Mask lanes, const Meeting& meeting);
  void Hold(Mask lanes, const Meeting& meeting) {
    Add({lanes, step_ + 1, frame_, Path::kHeld, &meeting, kAllLanes});
    Leave(lanes);
  }

  // Lets the lanes that a barrier holds go on.
  void Release() {
    for (Path& path : Paths()) {
      if (path.state == Path::kHeld) path.state = Path::kReady;
    }
  }
  // Notes that the running path may be waiting for another thread, so that its loop yields.
  void Poll() { polled_ = true; }

  [[noreturn]] void Fault(int lane, const std::string& message) const;
  [[noreturn]] void FaultAt(const Path& path, const std::string& message) const;
  // The line that a path has reached, or else the nearest call on the way there.
  uint32_t PlaceOf(const Step* step, const Frame* frame) const;
  uint32_t place() const { return step_->place ? step_->place : PlaceOf(step_, frame_); }

  Banks banks() const { return banks_; }
  Frame& frame() const { return *frame_; }
  Mask alive() const { return alive_; }
  std::span<const Path> paths() const { return {paths_, path_count_}; }
  uint32_t Thread(int lane) const { return index * kLanes + lane; }

  Block& block;
  const uint32_t index;

 private:
  static bool Execute(std::span<Warp> warps);
  void RunPath();
  void Compute(const Step& step, Mask lanes);
  std::span<Path> Paths() { return {paths_, path_count_}; }
  void Add(const Path& path) { paths_[path_count_++] = path; }
  bool Pick();
  void Enter(Frame* frame);
  // Ends the running path after this step, since the choice of path must be made again.
  void Leave(Mask lanes) {
    active_ &= ~lanes;
    stop_ = steps_;
  }
  bool Loop();
  Frame* NewFrame(const Function& function, int lane);
  void Vacate(Frame* frame, Mask lanes);
  void Pass(Mask lanes, const Frame& from, const std::vector<Passed>& sources, const Frame& to,
            const std::vector<Passed>& targets) const;
  void TryMeeting(const Meeting& meeting, Mask members);

  std::byte* banks_[3];

  std::vector<Row> invariants_;
  const Step *steps_, *end_;

  // The running path, and the step where another one waits to join it.
  Mask active_ = 0;
  const Step *step_ = nullptr, *stop_ = nullptr;
  Frame* frame_ = nullptr;
  bool polled_ = false;
  uint32_t spins_ = 0;

  Mask alive_ = 0;
  size_t path_count_ = 0;
  Path paths_[kLanes];  // all but the running one
  std::vector<std::unique_ptr<Frame>> frames_;
  std::vector<Frame*> free_frames_;
  size_t stack_bytes_ = 0;
  alignas(64) uint32_t deposits_[3][kLanes] = {};  // the inputs of lanes that wait in a meeting
  alignas(64) uint32_t outcome_[kLanes] = {};
  Row scratch_[2]{};
};

}  // namespace jaxkern::cpu
