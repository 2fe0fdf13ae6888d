// The three FFI stages that every GPU target has.
#pragma once

#include <memory>
#include <string_view>

#include "cuda/driver.h"
#include "target.h"

namespace jaxkern::cuda {

// `Site` is the state of one call site, made from its attributes `plan` and `image`. Its
// `Prepare(device, stream, operands, results)` loads and plans, before the program starts.
// `Run(site, stream, device, operands, results)` only queues work, so XLA may capture it.
template <class Site>
class Handlers {
 public:
  static bool Add(const TargetNames& names) {
    XLA_FFI_DEFINE_HANDLER(kInstantiate, Instantiate,
                           ffi::Ffi::BindInstantiate()
                               .Attr<std::string_view>("kernel")
                               .Attr<std::string_view>("plan")
                               .Attr<std::string_view>("image"));
    XLA_FFI_DEFINE_HANDLER(kInitialize, Initialize, BindCall(ffi::Ffi::BindInitialize()));
    XLA_FFI_DEFINE_HANDLER(kExecute, Execute, BindCall(ffi::Ffi::Bind()),
                           {ffi::Traits::kCmdBufferCompatible});
    XLA_FFI_DEFINE_HANDLER(kExecuteUncaptured, Execute, BindCall(ffi::Ffi::Bind()));
    return AddTarget<Site>(names.whole, "CUDA", kInstantiate, kInitialize, kExecute) &&
           AddTarget<Site>(names.split, "CUDA", kInstantiate, kInitialize, kExecute) &&
           AddTarget<Site>(names.uneven, "CUDA", kInstantiate, kInitialize, kExecuteUncaptured);
  }

 private:
  static ffi::ErrorOr<std::unique_ptr<Site>> Instantiate(std::string_view, std::string_view plan,
                                                         std::string_view image) {
    std::unique_ptr<Site> site;
    ffi::Error error = Guard([&] { site = std::make_unique<Site>(plan, image); });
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
};

}  // namespace jaxkern::cuda
