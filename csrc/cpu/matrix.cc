#include "cpu/binder.h"
namespace jaxkern::cpu {
Rules MatrixRules() { return {}; }
}  // namespace jaxkern::cpu
