// What the launch handler has done in this process. A replayed CUDA graph adds nothing.
#pragma once

#include <atomic>
#include <cstdint>

namespace jaxkern::cuda {

inline std::atomic<uint64_t> launch_count = 0;

}  // namespace jaxkern::cuda
