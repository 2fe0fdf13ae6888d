// The FFI handler for the CPU: it maps a plan's buffers into the kernel's memory and runs it.
#include <algorithm>
#include <cstring>

#include "cpu/launch.h"
#include "images.h"
#include "plan.h"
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

void PoisonBuffer(const Buffer& buffer, char* data) {
  if (buffer.element_size > 1) return Poison(data, buffer.bytes);
  std::string_view dtype = buffer.dtype;
  int byte = dtype == "bool"             ? 1
             : dtype.ends_with("fnuz")   ? 0x80
             : dtype == "float8_e8m0fnu" ? 0xff
                                         : 0x7f;
  std::fill_n(data, buffer.bytes, char(byte));
}

class State {
 public:
  static inline ffi::TypeId id = {};

  State(std::string_view plan, std::string_view image) : plan_(plan) {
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

  void Execute(ffi::RemainingArgs operands, ffi::RemainingRets results, ffi::ThreadPool& pool) {
    Launch launch{*program_,
                  plan_.name,
                  plan_.grid,
                  plan_.block,
                  plan_.shared,
                  plan_.batch,
                  plan_.examples,
                  variable_labels_,
                  Settings::FromEnvironment(),
                  [&](int64_t example) { return Prepare(example, operands, results); }};
    Run(launch, {pool.num_threads(), [&](auto task) { pool.Schedule(std::move(task)); }});
  }

 private:
  void Validate() const {
    auto [x, y, z] = plan_.block;
    CheckIntact(std::max({x, y, z}) <= 1024 && x * y * z - 1 < 1024 && plan_.grid[1] < 65536 &&
                plan_.grid[2] < 65536 && plan_.batch_dimension == Plan::kLoop);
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

  std::shared_ptr<Memory> Prepare(int64_t example, ffi::RemainingArgs operands,
                                  ffi::RemainingRets results) const {
    auto memory = std::make_shared<Memory>();
    memory->example = example;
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
    size_t first_buffer = memory->regions.size();
    for (size_t i = 0; i < plan_.buffers.size(); ++i) {
      const Buffer& buffer = plan_.buffers[i];
      char* data = plan_.Address(buffer, example, operands, results);
      if (buffer.access == Buffer::kUninitialised) PoisonBuffer(buffer, data);
      memory->regions.push_back({data, uint64_t(buffer.bytes), Space::kGlobal,
                                 buffer.access != Buffer::kInput, &buffer_labels_[i]});
    }
    for (const Slot& slot : plan_.slots) {
      uint64_t address = Regions::Start(first_buffer + slot.buffer);
      std::memcpy(memory->regions[kFirstVariable + slot.parameter].data + slot.offset, &address, 8);
    }
    for (const Symbol& symbol : plan_.symbols) {
      auto variable = std::ranges::find(variables, symbol.name, &Variable::name);
      if (variable == variables.end()) continue;  // The kernel never uses it.
      const Region& from = memory->regions[first_buffer + symbol.buffer];
      const Region& to = memory->regions[kFirstVariable + (variable - variables.begin())];
      CheckIntact(from.size == to.size);
      std::copy_n(from.data, from.size, to.data);
    }
    return memory;
  }

  Plan plan_;
  std::shared_ptr<const std::string> image_;
  std::shared_ptr<const Program> program_;
  std::vector<Label> variable_labels_, buffer_labels_;
};

ffi::ErrorOr<std::unique_ptr<State>> Instantiate(std::string_view, std::string_view plan,
                                                 std::string_view image) {
  std::unique_ptr<State> state;
  ffi::Error error = Guard([&] { state = std::make_unique<State>(plan, image); });
  if (error.failure()) return ffi::Unexpected(error);
  return state;
}

ffi::Error Execute(State* state, ffi::ThreadPool pool, ffi::RemainingArgs operands,
                   ffi::RemainingRets results) {
  return Guard([&] { state->Execute(operands, results, pool); });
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
                           .RemainingArgs()
                           .RemainingRets());

const bool kAdded = AddTarget<State>("jaxkern_launch_v1", "cpu", kInstantiate, nullptr, kExecute);

}  // namespace
}  // namespace jaxkern::cpu
