// How a handler offers itself to jaxkern/_call/registry.py, which registers it with XLA.
#pragma once

#include <vector>

#include "xla/ffi/api/ffi.h"

namespace jaxkern {

// The names under which one handler is known. XLA decides by name what it may do with a call.
struct TargetNames {
  const char* whole;   // Each device gets whole buffers.
  const char* split;   // XLA may split the batch over devices.
  const char* uneven;  // And pad it, so the handler may wait for the stream: never captured.
};

inline constexpr TargetNames kLaunchTargets = {"jaxkern_launch_v1", "jaxkern_launch_split_v1",
                                               "jaxkern_launch_uneven_v1"};

struct Target {
  const char* name = nullptr;      // versioned, since exports store it
  const char* platform = nullptr;  // "cpu" or "CUDA"
  XLA_FFI_TypeId* state_id = nullptr;
  const XLA_FFI_TypeInfo* state_info = nullptr;
  XLA_FFI_Handler* instantiate = nullptr;
  XLA_FFI_Handler* initialize = nullptr;  // optional
  XLA_FFI_Handler* execute = nullptr;
  XLA_FFI_Handler* record = nullptr;  // optional: see cuda/record.h
};

inline std::vector<Target>& Targets() {
  static std::vector<Target> targets;
  return targets;
}

// Call it from the initialiser of a variable beside the handlers. `State` has a static TypeId `id`.
template <class State>
bool AddTarget(const char* name, const char* platform, XLA_FFI_Handler* instantiate,
               XLA_FFI_Handler* initialize, XLA_FFI_Handler* execute,
               XLA_FFI_Handler* record = nullptr) {
  static constexpr XLA_FFI_TypeInfo info = xla::ffi::MakeTypeInfo<State>();
  Targets().push_back(
      {name, platform, &State::id, &info, instantiate, initialize, execute, record});
  return true;
}

}  // namespace jaxkern
