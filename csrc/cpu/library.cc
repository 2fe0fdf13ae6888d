// The functions that the driver supplies: printf, assert, malloc and free.
#include <algorithm>
#include <cstdio>
#include <cstring>

#include "cpu/access.h"
#include "fail.h"

namespace jaxkern::cpu {
namespace {

constexpr uint64_t kHeapBytes = 8 << 20;  // the GPU's default
constexpr int kMaxWidth = 4096;
const Label kHeapLabel{"", "a block from malloc", 16};

// One lane's call.
struct Call {
  uint64_t Argument(size_t index) const {
    uint64_t value = 0;
    const Passed& passed = arguments[index];
    std::copy_n(w.Bytes(w.frame(), passed, lane), std::min(passed.local.size, 8u),
                reinterpret_cast<char*>(&value));
    return value;
  }

  template <class T>
  T Load(uint64_t address) const {
    Access access{{Space::kGeneric, {}, 0}, Access::kRead, sizeof(T), sizeof(T), sizeof(T)};
    T value;
    ReadBytes(w, lane, Locate(w, lane, access, address), &value, sizeof value);
    return value;
  }

  std::string String(uint64_t address, size_t limit = -1) const {
    std::string text;
    for (char c; text.size() < limit && (c = Load<char>(address++));) text += c;
    return text;
  }

  Warp& w;
  int lane;
  const std::vector<Passed>& arguments;
};

class Printer {
 public:
  explicit Printer(const Call& call)
      : call_(call), format_(call.String(call.Argument(0))), next_(call.Argument(1)) {}

  uint64_t Print() {
    while (at_ < format_.size()) {
      if (format_[at_++] == '%') {
        Convert();
      } else {
        text_ += format_[at_ - 1];
      }
    }
    std::fwrite(text_.data(), 1, text_.size(), stdout);
    return count_;
  }

 private:
  template <class T>
  T Next() {
    next_ = (next_ + sizeof(T) - 1) / sizeof(T) * sizeof(T) + sizeof(T);
    ++count_;
    return call_.Load<T>(next_ - sizeof(T));
  }

  std::string Take(const char* characters) {
    size_t start =
        std::exchange(at_, std::min(format_.find_first_not_of(characters, at_), format_.size()));
    return format_.substr(start, at_ - start);
  }

  int TakeNumber() {
    long number =
        !Take("*").empty() ? Next<int32_t>() : std::atol(Take("0123456789").substr(0, 9).c_str());
    return std::clamp<long>(number, -kMaxWidth, kMaxWidth);
  }

  // The host's printf sees only a conversion that was built here, with a value of its type.
  void Convert() {
    size_t start = at_ - 1;
    std::string flags = Take("-+ #0");
    int width = TakeNumber(), precision = Take(".").empty() ? -1 : TakeNumber();
    std::string size = Take("hlzjtL");
    char kind = at_ < format_.size() ? format_[at_++] : ' ';
    auto add = [&](const std::string& length, auto value) {
      std::string spec = "%" + flags + "*.*" + length + kind;
      std::string piece(std::snprintf(nullptr, 0, spec.c_str(), width, precision, value), 0);
      std::snprintf(piece.data(), piece.size() + 1, spec.c_str(), width, precision, value);
      text_ += piece;
    };
    auto is_one_of = [&](std::string_view kinds) { return kinds.find(kind) != kinds.npos; };
    if (is_one_of("diouxX") && !size.empty() && size[0] != 'h') {
      add("ll", Next<long long>());
    } else if (is_one_of("diouxXc")) {
      add(kind != 'c' && (size == "h" || size == "hh") ? size : "", Next<int>());
    } else if (is_one_of("eEfFgGaA")) {
      add("", Next<double>());
    } else if (kind == 'p') {
      add("", reinterpret_cast<void*>(Next<uintptr_t>()));
    } else if (kind == 's') {
      uint64_t address = Next<uint64_t>();
      add("", (address ? call_.String(address, std::max(precision, -1)) : "(null)").c_str());
    } else {
      text_ += kind == '%' ? "%" : format_.substr(start, at_ - start);
    }
  }

  const Call& call_;
  std::string format_, text_;
  size_t at_ = 0;
  uint64_t next_, count_ = 0;
};

uint64_t Print(const Call& call) { return call.Argument(0) ? Printer(call).Print() : -1; }

uint64_t FailAssertion(const Call& call) {
  call.w.Fault(call.lane, DescribeAssertion(call.String(call.Argument(0))));
}

uint64_t Allocate(const Call& call) {
  Memory& memory = *call.w.block.memory;
  uint64_t size = call.Argument(0);
  if (size > kHeapBytes - memory.heap_bytes) return 0;
  if (memory.regions.size() == kFirstFrame) {
    call.w.Fault(call.lane, Concat("a launch can call malloc only ", kFirstFrame, " times here."));
  }
  memory.heap_bytes += size;
  Poison(memory.Allocate(size, Space::kGlobal, true, &kHeapLabel).data, size);
  return Regions::Start(memory.regions.size() - 1);
}

uint64_t Free(const Call& call) {
  Memory& memory = *call.w.block.memory;
  uint64_t address = call.Argument(0), number = Regions::Number(address);
  if (!address) return 0;
  if (number >= memory.regions.size() || address != Regions::Start(number) ||
      memory.regions[number].label != &kHeapLabel || !memory.owned[number]) {
    call.w.Fault(call.lane, kBadFreeWords);
  }
  memory.heap_bytes -= memory.regions[number].size;
  memory.regions[number] = {.label = &kHeapLabel};
  memory.owned[number].reset();
  return 0;
}

}  // namespace

void BindLibraryCall(Binder& b, std::string_view name, std::vector<Passed> results,
                     std::vector<Passed> arguments) {
  struct Entry {
    uint64_t (*function)(const Call&);
    size_t arguments;
  };
  static const std::map<std::string_view, Entry> kLibrary = {{"vprintf", {Print, 2}},
                                                             {"__assertfail", {FailAssertion, 5}},
                                                             {"malloc", {Allocate, 1}},
                                                             {"free", {Free, 1}}};
  if (!kLibrary.contains(name)) b.Refuse(Concat("calls ", name, ", which has no definition"));
  auto [function, count] = kLibrary.at(name);
  b.Require(arguments.size() == count);
  b.program.prints |= function == Print;
  b.program.blocks_interact |= function == Allocate || function == Free;
  b.Emit([=, function = function](Warp& w, Mask lanes) {
    for (int lane : Each(lanes)) {
      uint64_t value = function({w, lane, arguments});
      for (const Passed& result : results) {
        std::copy_n(reinterpret_cast<char*>(&value), std::min(result.local.size, 8u),
                    w.Bytes(w.frame(), result, lane));
      }
    }
  });
}

}  // namespace jaxkern::cpu
