// XLA's record stage, in which a launch adds a kernel node to XLA's CUDA graph. Without it XLA
// captures the execute stage as a child graph, and again whenever a buffer has moved.
#pragma once

#include <atomic>
#include <functional>
#include <span>
#include <string_view>

#include "cuda/driver.h"
#include "cuda/record_abi.h"
#include "plan.h"

namespace jaxkern::cuda {

// How often this process has recorded a launch.
inline std::atomic<uint64_t> recorded_count = 0;

// One launch of a plan, with the addresses in its parameters.
struct Node {
  Dim3 grid;
  std::span<const abi::Argument> parameters;
  CUfunction function;
  std::function<std::string_view()> cubin;  // at an address that no other image ever has
  bool waits;  // for the kernel before it, by itself, and so may start before that has ended
};

// The parameters that a call site last gave to a node. XLA asks for an update of every node when
// one buffer of the graph has moved, and the driver takes a microsecond over each.
struct LastNode {
  abi::Command command = nullptr;
  std::string parameters;
};

// What a handler binds in order to record.
struct Invocation {
  const XLA_FFI_Api* api;
  const void* context;
};

class Recorder {
 public:
  explicit Recorder(Invocation invocation);

  // A call does one of these, and the same one each time.
  void Launch(const Plan& plan, const Node& node, LastNode& last) const;
  void LeaveToCapture() const;

 private:
  abi::Command Create(const Plan& plan, const Node& node, const abi::Arguments& arguments) const;

  const abi::Api& api_;
  const abi::RecordExtension& extension_;
};

// A handler for the record stage, made of one that is bound for the execute stage.
template <XLA_FFI_Handler*& kHandler>
XLA_FFI_Error* InRecordStage(XLA_FFI_CallFrame* frame) {
  XLA_FFI_CallFrame known = *frame;
  known.stage = XLA_FFI_ExecutionStage_EXECUTE;
  return kHandler(&known);
}

// jax.ffi cannot register a record stage, so that takes XLA's own functions. Registering this
// handler, which does nothing, makes XLA show them to it.
XLA_FFI_Error* Introduce(XLA_FFI_CallFrame* frame);

// After that, registers the target of this name with its record stage, and a target `filler` that
// leaves its operand where it is. Does nothing and returns false if XLA's interface is another.
bool RegisterRecording(std::string_view name, std::string_view filler);

}  // namespace jaxkern::cuda

template <>
struct xla::ffi::CtxDecoding<jaxkern::cuda::Invocation> {
  using Type = jaxkern::cuda::Invocation;

  static std::optional<Type> Decode(const XLA_FFI_Api* api, XLA_FFI_ExecutionContext* context,
                                    DiagnosticEngine&) {
    return Type{api, context};
  }
};
