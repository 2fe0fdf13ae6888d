// What jaxkern/fft asks of cuFFT while it lowers a transform.
#pragma once

#include <nanobind/nanobind.h>

namespace jaxkern::cuda {

void BindFft(nanobind::module_& m);

}  // namespace jaxkern::cuda
