// The Python bindings of the handlers.
#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>

#include "cpu/refusal.h"
#include "cuda/fft_bindings.h"
#include "cuda/record.h"
#include "images.h"
#include "schedule.h"
#include "target.h"

namespace nb = nanobind;

namespace jaxkern {
namespace {

struct HeldImage {
  std::shared_ptr<const std::string> image;
};

std::string_view View(const nb::bytes& bytes) { return {bytes.c_str(), bytes.size()}; }

nb::list DescribeTargets() {
  nb::list described;
  for (const Target& target : Targets()) {
    nb::dict state, handlers;
    state["type_id"] = nb::capsule(target.state_id);
    state["type_info"] = nb::capsule(target.state_info);
    handlers["instantiate"] = nb::capsule(reinterpret_cast<void*>(target.instantiate));
    if (target.initialize) {
      handlers["initialize"] = nb::capsule(reinterpret_cast<void*>(target.initialize));
    }
    handlers["execute"] = nb::capsule(reinterpret_cast<void*>(target.execute));
    described.append(nb::make_tuple(target.name, target.platform, state, handlers));
  }
  return described;
}

}  // namespace

NB_MODULE(_native, m) {
  nb::set_leak_warnings(false);  // JAX's caches hold images until the process ends.
  m.def("targets", &DescribeTargets, "The name, platform, state type and handlers of each target.");
  m.def("launch_count", [] { return launch_count.load(); }, "Launches on a GPU, or rehearsed.");
  m.def(
      "recorded_count", [] { return cuda::recorded_count.load(); },
      "Those of them in XLA's record stage.");
  m.attr("introduce") = nb::capsule(reinterpret_cast<void*>(&cuda::Introduce));
  m.def("register_recording", &cuda::RegisterRecording);
  m.def("refusal", [](const nb::bytes& image) {
    std::string refusal = cpu::FindRefusal(View(image));
    return nb::bytes(refusal.data(), refusal.size()).attr("decode")("utf-8", "replace");
  });
  cuda::BindFft(m);
  nb::class_<HeldImage>(m, "Image", "Lets custom calls find an image by its key, while it lives.")
      .def("__init__", [](HeldImage* self, std::string_view key, const nb::bytes& bytes) {
        new (self) HeldImage{HoldImage(key, View(bytes))};
      });
}

}  // namespace jaxkern
