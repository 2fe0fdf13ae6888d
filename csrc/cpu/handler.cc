// The FFI handler for the CPU: it maps a plan's buffers into the kernel's memory and runs it.
#include <algorithm>
#include <cstring>
#include <mutex>

#include "cpu/launch.h"
#include "cpu/peers.h"
#include "images.h"
#include "plan.h"
#include "schedule.h"
#include "target.h"
#include "weak_cache.h"

namespace jaxkern::cpu {
namespace {

Label LabelOf(const Variable& variable) {
  const char* kind = variable.space == Space::kParam    ? "a parameter"
                     : variable.space == Space::kConst  ? "constant memory"
                     : variable.space == Space::kGlobal ? "a global variable"
                     : variable.size                    ? "shared memory"
                                                        : "dynamic shared memory";
  return {variable.label, kind, variable.element_size};
}

void PoisonBuffer(const Buffer& buffer, std::span<char> memory) {
  if (buffer.element_size > 1) return Poison(memory.data(), memory.size());
  std::string_view dtype = buffer.dtype;
  int byte = dtype == "bool"             ? 1
             : dtype.ends_with("fnuz")   ? 0x80
             : dtype == "float8_e8m0fnu" ? 0xff
                                         : 0x7f;
  std::ranges::fill(memory, char(byte));
}

// Whether several examples write one buffer, as they do the gradient of a weight that they share.
bool ExamplesInteract(const Plan& plan) {
  return std::ranges::any_of(plan.buffers, [&](const Buffer& buffer) {
    bool is_shared = false;
    for (size_t level = 0; level < plan.batch.size(); ++level) {
      is_shared |= plan.batch[level] > 1 && buffer.strides[level] == 0;
    }
    return is_shared && buffer.bytes && buffer.access != Buffer::kInput;
  });
}

class HostTransfers final : public Transfers {
  void Copy(void* to, const void* from, size_t bytes) const override {
    std::memcpy(to, from, bytes);
  }
  void ReadBack(void* host, const void* from, size_t bytes) const override {
    Copy(host, from, bytes);
  }
};

class State {
 public:
  static inline ffi::TypeId id = {};

  State(std::string_view plan, std::string_view image)
      : plan_(plan), peers_(plan_.peers, plan_.is_manual) {
    static auto& programs = *new WeakCache<const Program>;
    image_ = FindImage(plan_.image_key, image);
    program_ = programs.Get(plan_.image_key, [&] { return std::make_shared<Program>(*image_); });
    for (const Variable& variable : program_->variables) {
      variable_labels_.push_back(LabelOf(variable));
    }
    for (const Buffer& buffer : plan_.buffers) {
      buffer_labels_.push_back({buffer.name, buffer.dtype, buffer.element_size, true});
    }
    Validate();
  }

  void Execute(ffi::RemainingArgs operands, ffi::RemainingRets results, const Pool& pool) {
    std::optional<Plan> opened;
    if (plan_.open) opened = plan_.Opened(operands, results, HostTransfers());
    const Plan& plan = opened ? *opened : plan_;
    if (!plan.examples) return;
    if (plan.rehearsal) return Rehearse(plan, operands, results, pool);
    // An interpreted atomic is a plain load and store, so those on one buffer need one thread.
    Run(plan.grid, plan.batch, plan.examples, ExamplesInteract(plan) ? Pool{1, {}} : pool,
        [&](int64_t example) { return Prepare(plan, example, operands, results); });
  }

  const Peers& peers() const { return peers_; }

 private:
  // Stands where the GPU does for `Follow`: all examples lie in one memory.
  struct Rehearsal {
    uint64_t Start(int64_t buffer) const { return Regions::Start(state.FirstBuffer() + buffer); }
    void Put(const Slot& slot, uint64_t value) const { State::Put(*memory, slot, value); }
    void PutTensorMap(const TensorMap&, uint64_t) const { CheckIntact(false); }

    void ResetVariables() const {
      const std::vector<Variable>& variables = state.program_->variables;
      for (size_t i = 0; i < variables.size(); ++i) {
        if (variables[i].space != Space::kGlobal || !state.plan_.Resets(variables[i].name))
          continue;
        const Region& region = memory->regions[kFirstVariable + i];
        std::fill_n(region.data, region.size, 0);
        std::ranges::copy(variables[i].initial, region.data);
      }
    }

    void Fill(size_t index, uint64_t address) const {
      const Symbol& symbol = state.plan_.symbols[index];
      state.Fill(*memory, symbol, address - Start(symbol.buffer));
    }

    void Launch(Dim3 grid) const {
      state.Run(grid, {}, 1, pool, [&](int64_t) { return memory; });
    }

    const State& state;
    std::shared_ptr<Memory> memory;
    const Pool& pool;
  };

  void Validate() const {
    auto [x, y, z] = plan_.block;
    CheckIntact(std::max({x, y, z}) <= 1024 && x * y * z - 1 < 1024 && plan_.grid[1] < 65536 &&
                plan_.grid[2] < 65536 && (plan_.rehearsal || plan_.batch_dimension == Plan::kLoop));
    Check(plan_.tensor_maps.empty() &&
              std::ranges::all_of(plan_.cluster, [](uint32_t size) { return size <= 1; }),
          "kernel ", plan_.name, " is launched with clusters or tensor maps, which need a GPU. ",
          "Give its op a `reference`, and run it under jk.options(use_reference=True).");
    const std::vector<Variable>& variables = program_->variables;
    for (size_t i = 0; i < std::max(variables.size(), plan_.parameters.size()); ++i) {
      bool parameter = i < variables.size() && variables[i].space == Space::kParam;
      CheckIntact(parameter == (i < plan_.parameters.size()) &&
                  (!parameter || variables[i].size == std::ssize(plan_.parameters[i])));
    }
  }

  void Run(Dim3 grid, const std::vector<int64_t>& batch, int64_t examples, const Pool& pool,
           std::function<std::shared_ptr<Memory>(int64_t)> prepare) const {
    cpu::Run({*program_, plan_.name, grid, plan_.block, plan_.shared, batch, examples,
              variable_labels_, Settings::FromEnvironment(), std::move(prepare)},
             pool);
  }

  // Memory that holds one example and nothing else, so that a stray access is caught.
  std::shared_ptr<Memory> Prepare(const Plan& plan, int64_t example, ffi::RemainingArgs operands,
                                  ffi::RemainingRets results) const {
    std::shared_ptr<Memory> memory = WithVariables();
    memory->example = example;
    for (size_t i = 0; i < plan.buffers.size(); ++i) {
      const Buffer& buffer = plan.buffers[i];
      std::span<char> all = plan.Find(buffer, operands, results);
      AddBuffer(*memory, i, all.subspan(plan.Offset(buffer, example), buffer.bytes));
    }
    for (const Slot& slot : plan.slots) {
      Put(*memory, slot, Regions::Start(FirstBuffer() + slot.buffer));
    }
    for (const Symbol& symbol : plan.symbols) Fill(*memory, symbol, 0);
    return memory;
  }

  void Rehearse(const Plan& plan, ffi::RemainingArgs operands, ffi::RemainingRets results,
                const Pool& pool) {
    std::lock_guard lock(rehearsing_);
    if (!loaded_) loaded_ = WithVariables();
    loaded_->regions.resize(FirstBuffer());
    loaded_->heap_bytes = 0;
    for (size_t i = 0; i < plan.buffers.size(); ++i) {
      AddBuffer(*loaded_, i, plan.Find(plan.buffers[i], operands, results));
    }
    Rehearsal rehearsal{*this, loaded_, pool};
    Follow(plan, rehearsal);
  }

  size_t FirstBuffer() const { return kFirstVariable + program_->variables.size(); }

  std::shared_ptr<Memory> WithVariables() const {
    auto memory = std::make_shared<Memory>();
    memory->regions.resize(kFirstVariable);
    const std::vector<Variable>& variables = program_->variables;
    for (size_t i = 0; i < variables.size(); ++i) {
      const Variable& variable = variables[i];
      if (variable.space == Space::kShared) {
        memory->regions.emplace_back();
        continue;
      }
      Region& region = memory->Allocate(variable.size, variable.space,
                                        variable.space == Space::kGlobal, &variable_labels_[i]);
      std::ranges::copy(i < plan_.parameters.size() ? plan_.parameters[i] : variable.initial,
                        region.data);
    }
    return memory;
  }

  void AddBuffer(Memory& memory, size_t index, std::span<char> bytes) const {
    const Buffer& buffer = plan_.buffers[index];
    if (buffer.access == Buffer::kUninitialised) PoisonBuffer(buffer, bytes);
    memory.regions.push_back({bytes.data(), bytes.size(), Space::kGlobal,
                              buffer.access != Buffer::kInput, &buffer_labels_[index]});
  }

  static void Put(Memory& memory, const Slot& slot, uint64_t value) {
    std::memcpy(memory.regions[kFirstVariable + slot.parameter].data + slot.offset, &value, 8);
  }

  // Copies the example that starts `offset` bytes into the symbol's buffer.
  void Fill(Memory& memory, const Symbol& symbol, uint64_t offset) const {
    const std::vector<Variable>& variables = program_->variables;
    auto variable = std::ranges::find(variables, symbol.name, &Variable::name);
    if (variable == variables.end()) return;  // The kernel never uses it.
    const Region& to = memory.regions[kFirstVariable + (variable - variables.begin())];
    CheckIntact(uint64_t(plan_.buffers[symbol.buffer].bytes) == to.size);
    std::copy_n(memory.regions[FirstBuffer() + symbol.buffer].data + offset, to.size, to.data);
  }

  Plan plan_;
  Peers peers_;
  std::shared_ptr<const std::string> image_;
  std::shared_ptr<const Program> program_;
  std::vector<Label> variable_labels_, buffer_labels_;
  std::mutex rehearsing_;
  std::shared_ptr<Memory> loaded_;  // As on a GPU, its variables outlive a rehearsed launch.
};

ffi::ErrorOr<std::unique_ptr<State>> Instantiate(std::string_view, std::string_view plan,
                                                 std::string_view image) {
  std::unique_ptr<State> state;
  ffi::Error error = Guard([&] { state = std::make_unique<State>(plan, image); });
  if (error.failure()) return ffi::Unexpected(error);
  return state;
}

ffi::Future Execute(State* state, ffi::ThreadPool pool, ffi::RunId run, ffi::RemainingArgs operands,
                    ffi::RemainingRets results) {
  Pool threads{pool.num_threads(), [&](auto task) { pool.Schedule(std::move(task)); }};
  return state->peers().Launch(run.run_id, [&] { state->Execute(operands, results, threads); });
}

XLA_FFI_DEFINE_HANDLER(kInstantiate, Instantiate,
                       ffi::Ffi::BindInstantiate()
                           .Attr<std::string_view>("kernel")
                           .Attr<std::string_view>("plan")
                           .Attr<std::string_view>("image"));
XLA_FFI_DEFINE_HANDLER(kExecute, Execute,
                       ffi::Ffi::Bind()
                           .Ctx<ffi::State<State>>()
                           .Ctx<ffi::ThreadPool>()
                           .Ctx<ffi::RunId>()
                           .RemainingArgs()
                           .RemainingRets());

bool Add(const char* name) {
  return AddTarget<State>(name, "cpu", kInstantiate, nullptr, kExecute);
}

const bool kAdded =
    Add(kLaunchTargets.whole) && Add(kLaunchTargets.split) && Add(kLaunchTargets.uneven);

}  // namespace
}  // namespace jaxkern::cpu
