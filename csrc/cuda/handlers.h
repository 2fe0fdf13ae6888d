// The three FFI stages that every GPU target has.
#pragma once

#include <memory>
#include <string_view>

#include "cuda/driver.h"
#include "reader.h"
#include "target.h"

namespace jaxkern::cuda {

// `Site` is the state of one call site, made from its attributes `plan` and `image`. Its
// `Prepare(device, stream, operands, results)` loads and plans, before the program starts.
// `Run(site, stream, device, operands, results)` only queues work, so XLA may capture it.
template <class Site>
class Handlers {
 public:
  static bool Add(const TargetNames& names, XLA_FFI_Handler* record = nullptr) {
    XLA_FFI_DEFINE_HANDLER(kInstantiate, Instantiate, ffi::Ffi::BindInstantiate().Attrs());
    XLA_FFI_DEFINE_HANDLER(kInitialize, Initialize, BindCall(ffi::Ffi::BindInitialize()));
    XLA_FFI_DEFINE_HANDLER(kExecute, Execute, BindCall(ffi::Ffi::Bind()),
                           {ffi::Traits::kCmdBufferCompatible});
    XLA_FFI_DEFINE_HANDLER(kExecuteUncaptured, Execute, BindCall(ffi::Ffi::Bind()));
    return AddTarget<Site>(names.whole, "CUDA", kInstantiate, kInitialize, kExecute, record) &&
           AddTarget<Site>(names.split, "CUDA", kInstantiate, kInitialize, kExecute) &&
           AddTarget<Site>(names.uneven, "CUDA", kInstantiate, kInitialize, kExecuteUncaptured);
  }

  template <class Binding>
  static auto BindCall(Binding binding) {
    return std::move(binding)
        .template Ctx<ffi::State<Site>>()
        .template Ctx<ffi::PlatformStream<CUstream>>()
        .template Ctx<ffi::DeviceOrdinal>()
        .RemainingArgs()
        .RemainingRets()
        .Attrs();
  }

 private:
  static ffi::ErrorOr<std::unique_ptr<Site>> Instantiate(ffi::Dictionary attributes) {
    std::unique_ptr<Site> site;
    ffi::Error error = Guard([&] {
      auto plan = attributes.get<std::string_view>("plan");
      auto image = attributes.get<std::string_view>("image");
      CheckIntact(plan.has_value() && image.has_value());
      site = std::make_unique<Site>(*plan, *image);
    });
    if (error.failure()) return ffi::Unexpected(std::move(error));
    return site;
  }

  static ffi::Error Initialize(Site* site, CUstream stream, int32_t device,
                               ffi::RemainingArgs operands, ffi::RemainingRets results,
                               ffi::Dictionary) {
    return Guard([&] { site->Prepare(device, stream, operands, results); });
  }

  static ffi::Error Execute(Site* site, CUstream stream, int32_t device,
                            ffi::RemainingArgs operands, ffi::RemainingRets results,
                            ffi::Dictionary) {
    return Guard([&] { Run(*site, stream, device, operands, results); });
  }
};

}  // namespace jaxkern::cuda
