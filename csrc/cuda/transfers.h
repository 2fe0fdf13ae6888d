// The copies that an open batch needs, in the order of a stream.
#pragma once

#include "cuda/driver.h"
#include "open_batch.h"

namespace jaxkern::cuda {

class StreamTransfers final : public Transfers {
 public:
  explicit StreamTransfers(CUstream stream) : stream_(stream) {}

  void Copy(void* to, const void* from, size_t bytes) const override {
    CheckDriver(Driver().cuMemcpyDtoDAsync(CUdeviceptr(to), CUdeviceptr(from), bytes, stream_),
                "copying a starting value");
  }

  // It waits for the stream, so only a target that XLA never captures may come here.
  void ReadBack(void* host, const void* from, size_t bytes) const override {
    const char* doing = "finding this device's part of a batch";
    CheckDriver(Driver().cuMemcpyDtoHAsync(host, CUdeviceptr(from), bytes, stream_), doing);
    CheckDriver(Driver().cuStreamSynchronize(stream_), doing);
  }

 private:
  CUstream stream_;
};

}  // namespace jaxkern::cuda
