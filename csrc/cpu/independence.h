// Whether the order of a kernel's blocks may show in its plain stores.
#pragma once

#include "cpu/image.h"

namespace jaxkern::cpu {

// True if the address of a store to global memory ignores the block's index, or depends on
// loaded data, as in a scatter. Several blocks may then write one place.
bool StoresMayCollide(const Routine& routine);

}  // namespace jaxkern::cpu
