// The call that follows a checked launch: it reads the fault record, and raises what is in it.
// jaxkern/_ptx/guards/record.py describes that record, and jaxkern/_launch/checked.py the legend.
#include <algorithm>
#include <cstring>
#include <memory>

#include "cuda/driver.h"
#include "faults.h"
#include "reader.h"
#include "target.h"

namespace jaxkern {
namespace {

using Dim3 = std::array<uint32_t, 3>;

// The record of the first example that has a fault, and that example's index.
struct Findings {
  static constexpr int kPieceBits = 16;

  uint64_t Key() const { return ~words[0] >> kPieceBits; }
  uint64_t Pieces(int first, int count) const {
    uint64_t value = 0;
    for (int i = first + count; i-- > first;) value = value << kPieceBits | uint16_t(words[i]);
    return value;
  }

  uint64_t flags, words[6], example;
};

// What the numbers in a record stand for.
class Legend {
 public:
  explicit Legend(std::string_view record) {
    Reader r(record);
    r.Int(1, 1);
    kernel_ = r.Bytes();
    for (Dim3* sizes : {&grid_, &block_}) {
      for (uint32_t& size : *sizes) size = r.Int(1, INT32_MAX);
    }
    batch_ = r.List([&] { return r.Int(1); });
    block_shift_ = r.Int(0, 48), block_bits_ = r.Int(0, 48), warp_shift_ = r.Int(0, 48);
    places_ =
        r.List([&] { return Place{std::string(r.Bytes()), r.Int(), std::string(r.Bytes())}; });
    regions_ = r.List([&] {
      return Region{{std::string(r.Bytes()), std::string(r.Bytes()), r.Int(1), r.Bool()},
                    uint64_t(r.Int()),
                    r.Bool(),
                    Space(r.Int(0, kHeap)),
                    std::string(r.Bytes())};
    });
    sites_ = r.List([&] {
      Site site{Cause(r.Int(0, kOverflow)), r.Bool(), r.List([&] { return ReadMember(r); })};
      CheckIntact(!site.members.empty());
      return site;
    });
    r.Finish();
  }

  const std::string& kernel() const { return kernel_; }

  void Raise(const Findings& found) const {
    if (!found.words[0]) return;
    uint64_t key = found.Key(), code = found.Pieces(0, 2), where = found.Pieces(2, 4);
    uint64_t site = code >> kRegionBits, region = code & kNoRegion;
    CheckIntact(site < sites_.size() && (region < regions_.size() || region == kNoRegion));
    auto [member, message] =
        Describe(sites_[site], region == kNoRegion ? nullptr : &regions_[region], where);
    const Place& place = places_[member->place];
    uint64_t block = key >> block_shift_ & ((uint64_t{1} << block_bits_) - 1);
    uint64_t thread = (key >> warp_shift_ & 31) * 32 + (key & 31);
    FailAt({kernel_, place.file, place.line, place.text, Unravel(block, grid_),
            Unravel(thread, block_), int64_t(found.example), batch_},
           message);
  }

 private:
  static constexpr int kRegionBits = 12;
  static constexpr uint64_t kNoRegion = (1 << kRegionBits) - 1;
  static constexpr uint32_t kGone = ~0u;  // as the size of a region
  static constexpr uint64_t kNullReach = uint64_t{1} << 38;

  enum Cause { kAccess, kAssertion, kTrap, kCall, kFree, kOverflow };
  enum Space { kGlobal, kShared, kLocal, kHeap };

  struct Place {
    std::string file;
    int64_t line;
    std::string text;
  };
  struct Region {
    Label label;
    uint64_t size;
    bool writable;
    Space space;
    std::string text;  // if it is a string
  };
  // One test covers all the members of a site, which lie at fixed distances from each other.
  struct Member {
    int64_t place, distance;
    Attempt attempt;
  };
  struct Site {
    Cause cause;
    bool is_shared;
    std::vector<Member> members;
  };

  Member ReadMember(Reader& r) const {
    auto size = [&] { return uint32_t(r.Int(1, 4096)); };
    return {r.Int(0, std::ssize(places_) - 1),
            r.Int(INT32_MIN, INT32_MAX),
            {Attempt::Kind(r.Int(0, Attempt::kAtomic)), size(), size(), size()}};
  }

  static Dim3 Unravel(uint64_t index, const Dim3& sizes) {
    return {uint32_t(index % sizes[0]), uint32_t(index / sizes[0] % sizes[1]),
            uint32_t(index / sizes[0] / sizes[1])};
  }

  std::pair<const Member*, std::string> Describe(const Site& site, const Region* region,
                                                 uint64_t where) const {
    const Member* first = &site.members[0];
    switch (site.cause) {
      case kAssertion:
        return {first, DescribeAssertion(region ? region->text : "?")};
      case kTrap:
        return {first, kTrapWords};
      case kCall:
        return {first, DescribeBadCall(where)};
      case kFree:
        return {first, kBadFreeWords};
      case kOverflow:
        return {first, Concat("stack overflow, ", where,
                              " calls deep. If the recursion ends, raise JAXKERN_STACK_BYTES.")};
      case kAccess:
        break;
    }
    if (!region) {
      Stray stray = site.is_shared       ? Stray::kShared
                    : where < kNullReach ? Stray::kNull
                                         : Stray::kWild;
      return {first, DescribeStray(first->attempt.kind, stray, Concat("0x", std::hex, where))};
    }
    return DescribeAccess(site, *region, where);
  }

  std::pair<const Member*, std::string> DescribeAccess(const Site& site, const Region& region,
                                                       uint64_t where) const {
    const Member* first = &site.members[0];
    const Label& label = region.label;
    uint64_t size = region.size;
    if (region.space == kLocal || region.space == kHeap) {  // These come and go, so they say.
      size = where >> 32, where = int32_t(where);
      if (size == kGone) {
        Stray stray = region.space == kHeap ? Stray::kFreed : Stray::kReturned;
        return {first, DescribeStray(first->attempt.kind, stray, "")};
      }
    }
    for (const Member& member : site.members) {
      const Attempt& attempt = member.attempt;
      int64_t offset = where + member.distance;
      int64_t reach = region.space == kShared ? kSharedReach : kReach;
      if (offset < -reach || offset > int64_t(size) + reach) {
        Stray stray = region.space == kShared ? Stray::kShared : Stray::kWild;
        return {&member, DescribeStray(attempt.kind, stray,
                                       NameElement(label, offset, attempt.element_bytes))};
      }
      std::string miss =
          DescribeMiss(attempt, label, offset, size, region.writable, !batch_.empty());
      if (!miss.empty()) return {&member, miss};
    }
    if (first->attempt.kind == Attempt::kAtomic && region.space == kLocal) {
      return {first, kLocalAtomicWords};
    }
    // The offset is aligned, so the variable itself is not.
    return {first, DescribeMisaligned(first->attempt, label, where, size)};
  }

  std::string kernel_;
  Dim3 grid_, block_;
  std::vector<int64_t> batch_;
  int block_shift_, block_bits_, warp_shift_;
  std::vector<Place> places_;
  std::vector<Region> regions_;
  std::vector<Site> sites_;
};

// XLA gives a type of state one id, and the registry registers it once for each platform.
template <bool kIsGpu>
struct State : Legend {
  static inline ffi::TypeId id = {};

  using Legend::Legend;

  static ffi::ErrorOr<std::unique_ptr<State>> Make(std::string_view, std::string_view record) {
    std::unique_ptr<State> state;
    ffi::Error error = Guard([&] { state = std::make_unique<State>(record); });
    if (error.failure()) return ffi::Unexpected(std::move(error));
    return state;
  }

  static bool Add(XLA_FFI_Handler* execute) {
    XLA_FFI_DEFINE_HANDLER(
        kInstantiate, Make,
        ffi::Ffi::BindInstantiate().Attr<std::string_view>("kernel").Attr<std::string_view>(
            "legend"));
    return AddTarget<State>("jaxkern_report_v1", kIsGpu ? "CUDA" : "cpu", kInstantiate, nullptr,
                            execute);
  }
};

// The other operands are the launch's outputs, which pass through in place.
const void* FindFindings(ffi::RemainingArgs operands) {
  auto buffer = operands.get<ffi::AnyBuffer>(0);
  CheckIntact(buffer.has_value() && buffer->size_bytes() == sizeof(Findings));
  return buffer->untyped_data();
}

ffi::Error OnCpu(State<false>* legend, ffi::RemainingArgs operands, ffi::RemainingRets,
                 ffi::Dictionary) {
  return Guard([&] {
    Findings found;
    std::memcpy(&found, FindFindings(operands), sizeof found);
    legend->Raise(found);
  });
}

ffi::Error OnGpu(State<true>* legend, CUstream stream, ffi::RemainingArgs operands,
                 ffi::RemainingRets, ffi::Dictionary) {
  return Guard([&] {
    Findings found;
    const cuda::DriverApi& driver = cuda::Driver();
    cuda::ContextScope context(stream);
    auto source = reinterpret_cast<CUdeviceptr>(FindFindings(operands));
    CUresult result = driver.cuMemcpyDtoHAsync(&found, source, sizeof found, stream);
    if (result == CUDA_SUCCESS) result = driver.cuStreamSynchronize(stream);
    cuda::CheckDriver(result, "waiting for the checked launch of ", legend->kernel());
    legend->Raise(found);
  });
}

XLA_FFI_DEFINE_HANDLER(
    kOnCpu, OnCpu,
    ffi::Ffi::Bind().Ctx<ffi::State<State<false>>>().RemainingArgs().RemainingRets().Attrs());
// It waits for the stream, so it lacks the trait with which XLA would put it in a CUDA graph.
XLA_FFI_DEFINE_HANDLER(kOnGpu, OnGpu,
                       ffi::Ffi::Bind()
                           .Ctx<ffi::State<State<true>>>()
                           .Ctx<ffi::PlatformStream<CUstream>>()
                           .RemainingArgs()
                           .RemainingRets()
                           .Attrs());

const bool kAdded = State<false>::Add(kOnCpu) && State<true>::Add(kOnGpu);

}  // namespace
}  // namespace jaxkern
