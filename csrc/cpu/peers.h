// Makes a fault on one of a program's CPU devices the error of them all.
//
// A device that fails never comes to its next collective, where XLA lets the others wait and then
// aborts the process. So no device goes on from a launch until all have finished it. Under
// `shard_map` some may never make it, as in a branch of `cond`. The others notice that once nothing
// has been interpreted for a while, and from then on do not wait at that call site.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>

#include "error.h"

namespace jaxkern::cpu {

// The devices that share one call site.
class Peers {
 public:
  Peers(int64_t count, bool may_diverge);

  // Makes this device's launch, in the execution `run`. The result has the first fault of any.
  // It blocks no thread of XLA's, since devices may take independent launches in different orders.
  ffi::Future Launch(int64_t run, const std::function<void()>& launch) const;

  struct Site;

 private:
  std::shared_ptr<Site> site_;
};

}  // namespace jaxkern::cpu
