// The steps that carry out a plan on a GPU. The interpreter takes the same ones in a rehearsal,
// which is how tests without a GPU come to execute them.
#pragma once

#include <algorithm>
#include <atomic>

#include "plan.h"

namespace jaxkern {

// The launches of this process that `Follow` has made. A replayed CUDA graph adds nothing.
inline std::atomic<uint64_t> launch_count = 0;

// A `Device` has these, whose effects must come in the order of the calls:
//   uint64_t Start(buffer index)      the address of a buffer, as the kernel sees it
//   void Put(slot, uint64_t)          sets 8 bytes of a parameter
//   void PutTensorMap(map, address)   sets a descriptor in a parameter
//   void ResetVariables()             restores those that `Plan::Resets` names
//   void Fill(symbol index, address)  copies a buffer's example to its variable
//   void Launch(grid)
template <class Device>
void Follow(const Plan& plan, Device& device) {
  bool loops = plan.batch_dimension == Plan::kLoop;
  int64_t last = std::ssize(plan.parameters) - 1, next = last - std::ssize(plan.batch_parameters);
  for (uint64_t value : plan.batch_parameters) device.Put(Slot{0, next++, 0}, value);
  for (int64_t first = 0; first < plan.examples; first += plan.examples_per_launch) {
    auto address = [&](int64_t buffer) {  // A rewritten kernel finds its example by itself.
      return device.Start(buffer) + plan.Offset(plan.buffers[buffer], loops ? first : 0);
    };
    for (const Slot& slot : plan.slots) device.Put(slot, address(slot.buffer));
    for (const TensorMap& map : plan.tensor_maps) {
      device.PutTensorMap(map, address(map.slot.buffer));
    }
    device.ResetVariables();
    for (size_t i = 0; i < plan.symbols.size(); ++i) {
      device.Fill(i, address(plan.symbols[i].buffer));
    }
    Dim3 grid = plan.grid;
    if (!loops) {
      int64_t examples = std::min(plan.examples_per_launch, plan.examples - first);
      uint32_t& blocks = grid[plan.batch_dimension];
      blocks = (blocks * examples + plan.pack - 1) / plan.pack;
      device.Put(Slot{0, last, 0}, first);
    }
    device.Launch(grid);
    launch_count.fetch_add(1, std::memory_order_relaxed);
  }
}

}  // namespace jaxkern
