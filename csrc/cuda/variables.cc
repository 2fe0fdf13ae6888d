// Finds variables in a cubin and on a device, and saves and restores their values.
#include "cuda/variables.h"

#include <cstring>

namespace jaxkern::cuda {
namespace {

// The parts of ELF that are needed here. <elf.h> is not on every system that builds the module.
struct Section {
  uint32_t name, type;
  uint64_t flags, address, offset, size;
  uint32_t link, info;
  uint64_t alignment, entry_size;
};

struct ElfSymbol {
  uint32_t name;
  uint8_t info, other;
  uint16_t section;
  uint64_t value, size;
};

constexpr size_t kSectionsAt = 0x28, kSectionCountAt = 0x3c, kSectionNamesAt = 0x3e;
constexpr uint32_t kSymbolTable = 2, kObject = 1;

class Cubin {
 public:
  struct Variable {
    std::string name;
    size_t bytes;
    bool is_zero;
  };

  explicit Cubin(std::string_view bytes) : bytes_(bytes), count_(Read<uint16_t>(kSectionCountAt)) {}

  // Those in global memory.
  std::vector<Variable> Variables() const {
    std::vector<Variable> variables;
    for (size_t i = 0; i < count_; ++i) {
      Section table = SectionAt(i);
      for (size_t at = 0; table.type == kSymbolTable && at < table.size; at += sizeof(ElfSymbol)) {
        auto symbol = Read<ElfSymbol>(table.offset + at);
        if ((symbol.info & 0xf) != kObject || symbol.section >= count_ || !symbol.size) continue;
        std::string place = Name(Read<uint16_t>(kSectionNamesAt), SectionAt(symbol.section).name);
        if (place != ".nv.global" && place != ".nv.global.init") continue;
        variables.push_back({Name(table.link, symbol.name), symbol.size, place == ".nv.global"});
      }
    }
    return variables;
  }

 private:
  template <class T>
  T Read(size_t offset) const {
    CheckIntact(offset <= bytes_.size() && sizeof(T) <= bytes_.size() - offset);
    T value;
    std::memcpy(&value, bytes_.data() + offset, sizeof value);
    return value;
  }

  Section SectionAt(size_t index) const {
    return Read<Section>(Read<uint64_t>(kSectionsAt) + index * sizeof(Section));
  }

  std::string Name(size_t section, size_t offset) const {
    std::string name;
    for (size_t at = SectionAt(section).offset + offset; char c = Read<char>(at); ++at) name += c;
    return name;
  }

  std::string_view bytes_;
  size_t count_;
};

}  // namespace

CUdeviceptr FindVariable(const Plan& plan, CUlibrary library, const std::string& name,
                         size_t bytes) {
  CUdeviceptr address;
  size_t found;
  CUresult result = Driver().cuLibraryGetGlobal(&address, &found, library, name.c_str());
  if (result == CUDA_ERROR_NOT_FOUND) {
    result = Driver().cuLibraryGetManaged(&address, &found, library, name.c_str());
  }
  CheckDriver(result, "finding the variable ", name, " of ", plan.name);
  CheckIntact(found == bytes);
  return address;
}

void InitialValues::Save(const Plan& plan, std::string_view cubin, CUlibrary library,
                         CUstream stream) {
  RelaxedCapture relaxed;
  CheckDriver(Driver().cuCtxGetCurrent(&context_), "finding the context");
  for (const auto& [name, bytes, is_zero] : Cubin(cubin).Variables()) {
    if (!plan.Resets(name)) continue;
    Value& value = values_.emplace_back(Value{FindVariable(plan, library, name, bytes), 0, bytes});
    if (is_zero) continue;
    CheckDriver(Driver().cuMemAlloc(&value.copy, bytes), "allocating ", bytes,
                " bytes for the initial value of ", name, " of ", plan.name);
    CheckDriver(Driver().cuMemcpyDtoDAsync(value.copy, value.variable, bytes, stream),
                "saving the variable ", name, " of ", plan.name);
  }
  if (values_.empty()) return;
  CheckDriver(Driver().cuStreamSynchronize(stream), "saving the variables of ", plan.name);
}

void InitialValues::Restore(const Plan& plan, CUstream stream) const {
  for (auto [variable, copy, bytes] : values_) {
    CheckDriver(copy ? Driver().cuMemcpyDtoDAsync(variable, copy, bytes, stream)
                     : Driver().cuMemsetD8Async(variable, 0, bytes, stream),
                "resetting the variables of ", plan.name);
  }
}

InitialValues::~InitialValues() {
  if (!context_ || Driver().cuCtxPushCurrent(context_) != CUDA_SUCCESS) return;
  RelaxedCapture relaxed;
  for (const Value& value : values_) {
    if (value.copy) Driver().cuMemFree(value.copy);  // waits for queued copies
  }
  Driver().cuCtxPopCurrent(&context_);
}

}  // namespace jaxkern::cuda
