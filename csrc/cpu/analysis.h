// What a function's code says of its accesses, before it runs.
#pragma once

#include "cpu/image.h"

namespace jaxkern::cpu {

// True if the address of a store to global memory ignores the block's index, or depends on
// loaded data, as in a scatter. Several blocks may then write one place.
bool StoresMayCollide(const Routine& routine);

// For each statement, whether it is a load that peeks at the address of an atomic, as the usual
// loop around atomicCAS does. Such a load is meant to run beside the atomics of other threads.
std::vector<bool> FindPeeks(const Routine& routine);

}  // namespace jaxkern::cpu
