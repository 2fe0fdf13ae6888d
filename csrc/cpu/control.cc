// Branches, calls, the end of a thread, and barriers.
#include "cpu/access.h"
#include "fail.h"

namespace jaxkern::cpu {
namespace {

void BindBranch(Binder& b) {
  b.Take("uni");
  b.EmitBranch(b[0]);
}

void BindSwitch(Binder& b) {
  b.NeedOne({"idx"});
  b.Take("uni");
  Value index = b.Read(0, kB32);
  std::vector<size_t> labels;
  for (const Operand& label : b[1].items) {
    b.Require(label.kind == Operand::kLabel);
    labels.push_back(label.value);
  }
  b.Emit([=](Warp& w, Mask lanes) {
    const uint32_t* indices = w.Get(index);
    while (lanes) {
      uint32_t chosen = indices[First(lanes)];
      if (chosen >= labels.size()) {
        w.Fault(First(lanes),
                Concat("jump to entry ", chosen, " of a table of ", labels.size(), "."));
      }
      Mask group = lanes & Where([&](int i) { return indices[i] == chosen; });
      w.Jump(group, w.frame().function->starts[labels[chosen]]);
      lanes &= ~group;
    }
  });
}

const Function& FunctionAt(const Warp& w, int lane, uint64_t address, size_t results,
                           size_t arguments) {
  const std::vector<Function>& functions = w.block.launch.program.functions;
  uint64_t index = (address - FunctionAddress(0)) / (FunctionAddress(1) - FunctionAddress(0));
  if (index == 0 || index >= functions.size() || FunctionAddress(index) != address ||
      !functions[index].defined) {
    w.Fault(lane, DescribeBadCall(address));
  }
  const Function& callee = functions[index];
  if (callee.parameters.size() != arguments || callee.results.size() < results) {
    w.Fault(lane, "call through a pointer to a function of another type.");
  }
  return callee;
}

void BindCall(Binder& b) {
  b.Take("uni");
  size_t next = 0;
  auto read_list = [&](bool written) {
    std::vector<Passed> list;
    if (next < b.size() && b[next].kind == Operand::kList) {
      for (const Operand& item : b[next++].items) list.push_back(b.Pass(item, written));
    }
    return list;
  };
  std::vector<Passed> results = read_list(true);
  const Operand& callee = b[next++];
  std::vector<Passed> arguments = read_list(false);
  if (next < b.size()) b[next];  // A prototype or a list of targets.
  if (callee.kind == Operand::kFunction && !b.image.routines[callee.value].defined) {
    return BindLibraryCall(b, b.image.routines[callee.value].name, results, arguments);
  }
  Value pointer = b.Read(callee, kB64);
  b.Emit([=](Warp& w, Mask lanes) {
    const uint64_t* addresses = w.Get<uint64_t>(pointer);
    while (lanes) {
      int lane = First(lanes);
      Mask group = lanes & Where([&](int i) { return addresses[i] == addresses[lane]; });
      w.Call(group, FunctionAt(w, lane, addresses[lane], results.size(), arguments.size()), results,
             arguments);
      lanes &= ~group;
    }
  });
}

void BindReturn(Binder& b) {
  b.Take("uni");
  b.Emit([](Warp& w, Mask lanes) { w.Return(lanes); });
}

void BindExit(Binder& b) {
  b.Emit([](Warp& w, Mask lanes) { w.Exit(lanes); });
}

void BindTrap(Binder& b) {
  b.Emit([](Warp& w, Mask lanes) { w.Fault(First(lanes), kTrapWords); });
}

void BindSleep(Binder& b) {
  b.Read(0, b.TakeType({"u32"}));
  b.Emit([](Warp& w, Mask) { w.Poll(); });
}

void BindFence(Binder& b) {
  TakeOrder(b);
  b.Take("gl");
  b.Emit([](Warp& w, Mask lanes) {
    w.Poll();
    w.block.races.order.Fence(w, lanes);
  });
}

void BindWarpBarrier(Binder& b) {
  b.NeedOne({"sync"});
  Meeting meeting{
      "__syncwarp", b.Read(0, kB32), false, {}, {}, [](Warp& w, Mask lanes, const auto&) {
        w.block.races.order.Meet(w, lanes);
        return true;
      }};
  b.Emit([=](Warp& w, Mask lanes) { w.Meet(lanes, meeting); });
}

// The lanes of a warp first wait for each other, and then come to the block's barrier as one.
void BindBarrier(Binder& b) {
  if (b.Take("warp")) return BindWarpBarrier(b);
  if (b.Take("cluster")) b.Refuse("synchronises a cluster, which needs a GPU");
  b.Take("cta");
  bool aligned = b.Take("aligned") || b.opcode() == "bar";
  int form = b.NeedOne({"sync", "arrive", "red"});
  bool waits = form != 1, reduces = form == 2;
  bool counted = b.size() == 2u + 2 * reduces;
  const Operand& id = b[reduces];
  Meeting meeting{
      id.kind == Operand::kInteger ? Concat("barrier ", id.value) : "barrier",
      b.Constant(kAllLanes),
      aligned,
      {b.Read(id, kB32), counted ? b.Read(reduces + 1, kB32) : b.Constant(0)},
      {},
      [=](Warp& w, Mask lanes, const Meeting::Exchange& x) {
        int lane = First(lanes);
        Mask votes = reduces ? lanes & Where([&](int i) { return x.in[2][i] != 0; }) : 0;
        return w.block.Arrive(w, lane, x.in[0][lane], x.in[1][lane], waits, std::popcount(votes));
      }};
  if (reduces) meeting.inputs.push_back(b.Read(b.size() - 1, kPred));
  if (id.kind == Operand::kInteger && id.value == 0 && form == 0 && !counted) {
    return b.Emit([=](Warp& w, Mask lanes) {
      if (lanes != w.alive()) return w.Meet(lanes, meeting);
      if (!w.block.Synchronise(w)) w.Hold(lanes, meeting);
    });
  }
  b.Emit([=](Warp& w, Mask lanes) { w.Meet(lanes, meeting); });
  if (!reduces) return;
  int operation = b.NeedOne({"popc", "and", "or"});
  Value result = b.Output(b[0], b.TakeType({operation ? "pred" : "u32"}));
  b.Emit([=](Warp& w, Mask lanes) {
    auto [threads, votes] = w.block.tally(w);
    w.Fill(result, operation ? ToLane(operation == 1 ? votes == threads : votes > 0) : votes,
           lanes);
  });
}

// Launches never overlap here, so there is nothing to wait for.
void BindGridDependency(Binder& b) { b.NeedOne({"wait", "launch_dependents"}); }

}  // namespace

Rules ControlRules() {
  return {{"bra", BindBranch},
          {"brx", BindSwitch},
          {"call", BindCall},
          {"ret", BindReturn},
          {"exit", BindExit},
          {"trap", BindTrap},
          {"brkpt", BindTrap},
          {"nanosleep", BindSleep},
          {"fence", BindFence},
          {"membar", BindFence},
          {"bar", BindBarrier},
          {"barrier", BindBarrier},
          {"griddepcontrol", BindGridDependency}};
}

}  // namespace jaxkern::cpu
