// cp.async and mbarrier.
#include <algorithm>
#include <cstring>

#include "cpu/access.h"
#include "fail.h"

namespace jaxkern::cpu {
namespace {

std::vector<Copy>& CopiesOf(Warp& w, int lane) {
  w.block.copies.resize(w.block.launch.Threads());
  return w.block.copies[w.Thread(lane)];
}

// Completes a thread's copies that are at least `age` commits old.
void Complete(Warp& w, int lane, uint32_t age) {
  std::erase_if(CopiesOf(w, lane), [&](const Copy& copy) {
    if (copy.age < age) return false;
    w.block.races.Land(w, lane, copy.offset, copy.size);
    std::memcpy(w.block.shared.data() + copy.offset, copy.bytes, copy.size);
    return true;
  });
}

void BindIssue(Binder& b) {
  constexpr size_t kMaxCopies = 1 << 16;
  b.Require(b.TakeSpace() == Space::kGlobal && b.TakeSpace() == Space::kShared);
  b.TakeCacheHints();
  uint32_t size = b[2].value;
  b.Require(b[2].kind == Operand::kInteger && (size == 4 || size == 8 || size == 16));
  Access to{b.ReadAddress(b[0], Space::kShared), Access::kWrite, size, size, size};
  Access from{b.ReadAddress(b[1], Space::kGlobal), Access::kRead, size, size, size};
  // The last operand is either the bytes to read, or whether to read none.
  bool ignores = b.size() > 3 && b.IsPredicate(b[3]);
  Value limit = b.size() > 3 ? b.Read(3, ignores ? kPred : kB32) : b.Constant(size);
  b.Emit([=](Warp& w, Mask lanes) {
    for (int lane : Each(lanes)) {
      Access source = from;
      source.bytes = ignores ? w.Get(limit)[lane] ? 0 : size : w.Get(limit)[lane];
      if (source.bytes > size) {
        w.Fault(lane, Concat("cp.async reads ", source.bytes, " bytes for a copy of ", size, "."));
      }
      Copy copy{{}, uint32_t(Locate(w, lane, to).data - w.block.shared.data()), size, 0};
      if (source.bytes) std::memcpy(copy.bytes, Locate(w, lane, source).data, source.bytes);
      w.block.races.Write(w, lane, copy.offset, size, Races::kPending, copy.bytes);
      if (CopiesOf(w, lane).size() == kMaxCopies) Complete(w, lane, 0);
      CopiesOf(w, lane).push_back(copy);
    }
  });
}

// How an mbarrier is kept in its 64 bits, which PTX leaves open. A state is such a value too.
struct Mbarrier {
  static constexpr uint32_t kMaxCount = (1 << 20) - 1, kValid = 0x5a5;

  uint64_t pending : 20, expected : 20, mark : 23, phase : 1;
};

struct MbarrierAccess {
  MbarrierAccess(Binder& b, size_t operand) {
    b.TakeType({"b64"});
    access = {b.ReadAddress(b[operand], b.TakeSpace()), Access::kWrite, 8, 8, 8};
  }

  // Calls `change` with the barrier and its address, and stores what that leaves.
  template <class Change>
  void operator()(Warp& w, int lane, Change change, bool initialises = false) const {
    Target target = Locate(w, lane, access);
    if (target.space != Space::kShared) w.Fault(lane, "an mbarrier must be in shared memory.");
    Mbarrier barrier;
    std::memcpy(&barrier, target.data, 8);
    if (!initialises && barrier.mark != Mbarrier::kValid) {
      w.Fault(lane,
              "this mbarrier is not initialised. Let one thread initialise it, and put "
              "__syncthreads() before its first use.");
    }
    change(barrier, target.address);
    WriteBytes(w, lane, target, &barrier, 8, initialises ? Races::kWeak : Races::kStrong);
  }

  Access access;
};

void Arrive(Warp& w, int lane, Mbarrier& barrier, uint32_t count) {
  if (count > barrier.pending) {
    w.Fault(lane, Concat(count, " arrivals at an mbarrier that expects only ",
                         uint32_t(barrier.pending), " more."));
  }
  barrier.pending -= count;
  if (barrier.pending) return;
  barrier.pending = barrier.expected;
  barrier.phase ^= 1;
}

void BindCopyArrive(Binder& b) {
  b.NeedOne({"arrive"});
  uint32_t count = b.Take("noinc");
  MbarrierAccess at(b, 0);
  b.Emit([=](Warp& w, Mask lanes) {
    for (int lane : Each(lanes)) Complete(w, lane, 0);
    w.block.races.order.Fence(w, lanes);
    for (int lane : Each(lanes)) {
      at(w, lane, [&](Mbarrier& barrier, uint64_t address) {
        w.block.races.order.Publish(w.Thread(lane), address);
        if (count) Arrive(w, lane, barrier, count);
      });
    }
  });
}

void BindCopy(Binder& b) {
  if (b.TakeOne({"bulk", "reduce"}) >= 0) b.Refuse("is a TMA copy, which needs a GPU");
  b.NeedOne({"async"});
  int form = b.TakeOne({"commit_group", "wait_group", "wait_all", "mbarrier"});
  if (form < 0) return BindIssue(b);
  if (form == 3) return BindCopyArrive(b);
  b.Require(form != 1 || b[0].kind == Operand::kInteger);
  uint32_t age = form == 1 ? b[0].value + 1 : 0;
  b.Emit([=](Warp& w, Mask lanes) {
    for (int lane : Each(lanes)) {
      if (form) {
        Complete(w, lane, age);
      } else {
        for (Copy& copy : CopiesOf(w, lane)) ++copy.age;
      }
    }
  });
}

void BindInitialise(Binder& b, bool valid) {
  MbarrierAccess at(b, 0);
  Value counts = valid ? b.Read(1, kB32) : b.Constant(1);
  b.Emit([=](Warp& w, Mask lanes) {
    for (int lane : Each(lanes)) {
      uint32_t count = w.Get(counts)[lane];
      if (count - 1 >= Mbarrier::kMaxCount) {
        w.Fault(lane, Concat("an mbarrier cannot count ", count, " arrivals."));
      }
      Mbarrier fresh{count, count, valid ? Mbarrier::kValid : 0, 0};
      at(w, lane, [&](Mbarrier& barrier, uint64_t) { barrier = fresh; }, true);
    }
  });
}

void BindArrive(Binder& b, bool drops) {
  b.Take("noComplete");
  MbarrierAccess at(b, 1);
  Value counts = b.size() > 2 ? b.Read(2, kB32) : b.Constant(1), state = b.Output(b[0], kB64);
  b.Emit([=](Warp& w, Mask lanes) {
    w.block.races.order.Fence(w, lanes);
    for (int lane : Each(lanes)) {
      at(w, lane, [&](Mbarrier& barrier, uint64_t address) {
        uint32_t count = w.Get(counts)[lane];
        w.Get<uint64_t>(state)[lane] = std::bit_cast<uint64_t>(barrier);
        w.block.races.order.Publish(w.Thread(lane), address);
        if (drops) barrier.expected -= count;
        Arrive(w, lane, barrier, count);
      });
    }
  });
}

void BindTest(Binder& b) {
  bool parity = b.Take("parity");
  MbarrierAccess at(b, 1);
  Value phases = b.Read(2, parity ? kB32 : kB64), result = b.Output(b[0], kPred);
  if (b.size() > 3) b[3];  // How long it may wait.
  b.Emit([=](Warp& w, Mask lanes) {
    w.Poll();
    for (int lane : Each(lanes)) {
      at(w, lane, [&](Mbarrier& barrier, uint64_t address) {
        uint32_t phase = parity ? w.Get(phases)[lane] & 1
                                : std::bit_cast<Mbarrier>(w.Get<uint64_t>(phases)[lane]).phase;
        w.Get(result)[lane] = ToLane(phase != barrier.phase);
        if (phase != barrier.phase) w.block.races.order.Acquire(w.Thread(lane), address);
      });
    }
  });
}

void BindMbarrier(Binder& b) {
  TakeOrder(b);
  int form = b.NeedOne(
      {"init", "inval", "arrive", "arrive_drop", "test_wait", "try_wait", "pending_count"});
  if (form < 2) return BindInitialise(b, form == 0);
  if (form < 4) return BindArrive(b, form == 3);
  if (form < 6) return BindTest(b);
  Operation pending =
      Scalar([](uint64_t state) { return uint32_t(std::bit_cast<Mbarrier>(state).pending); });
  b.Write(kB32, b.Apply(pending, {b.Read(1, b.TakeType({"b64"}))}));
}

}  // namespace

Rules AsyncRules() { return {{"cp", BindCopy}, {"mbarrier", BindMbarrier}}; }

}  // namespace jaxkern::cpu
