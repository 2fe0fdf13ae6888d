// The Python bindings for cuFFT.
#include "cuda/fft_bindings.h"

#include "cuda/fft_plan.h"

namespace nb = nanobind;

namespace jaxkern::cuda {
namespace {

void LoadCufft() {
  nb::gil_scoped_acquire gil;
  try {
    nb::module_::import_("jaxkern.fft._library").attr("load")();
  } catch (const nb::python_error& error) {
    Fail(nb::str(error.value()).c_str());
  }
}

int Version() {
  int version;
  CheckCufft(Cufft().GetVersion(&version), "reporting its version");
  return version;
}

nb::tuple TryPlan(const nb::bytes& record) {
  FftRecipe recipe({record.c_str(), record.size()});
  try {
    nb::gil_scoped_release unlocked;
    FftPlan plan(recipe);
    nb::gil_scoped_acquire gil;
    return nb::make_tuple(0, "", plan.work_bytes(), plan.single_pass());
  } catch (const CufftError& error) {
    return nb::make_tuple(error.status, error.what(), 0, false);
  }
}

}  // namespace

void BindFft(nb::module_& m) {
  load_cufft = LoadCufft;
  m.def("cufft_version", &Version, "cuFFT's version, such as 12000. It loads the library.");
  m.def("try_fft_plan", &TryPlan,
        "Plans in the current context. Gives the cufftResult and its meaning, the bytes of the "
        "work area, and whether the transform is one kernel.");
  m.def("live_fft_plans", [] { return live_fft_plans.load(); }, "The cuFFT plans that exist.");
}

}  // namespace jaxkern::cuda
