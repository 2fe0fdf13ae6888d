// Reads a plan, and checks it against itself and against the buffers of a call.
#include "plan.h"

#include <algorithm>
#include <charconv>
#include <limits>

namespace jaxkern {
namespace {

constexpr int64_t kVersion = 2;
constexpr int64_t kIntMax = std::numeric_limits<int32_t>::max();
constexpr int64_t kTensorMapBytes = 128;

Dim3 ReadDim3(Reader& in) {
  Dim3 sizes;
  for (uint32_t& size : sizes) size = in.Int(0, kIntMax);
  return sizes;
}

int64_t Product(const std::vector<int64_t>& sizes) {
  int64_t product = 1;
  for (int64_t size : sizes) CheckIntact(!__builtin_mul_overflow(product, size, &product));
  return product;
}

std::vector<uint64_t> BatchParameters(const Plan& plan) {
  std::vector<uint64_t> values;
  for (uint64_t size : std::span(plan.batch).subspan(1)) {
    values.insert(values.end(), {size, std::numeric_limits<uint64_t>::max() / size});
  }
  for (const Slot& slot : plan.slots) {
    const std::vector<int64_t>& strides = plan.buffers[slot.buffer].strides;
    if (std::ranges::any_of(strides, [](int64_t stride) { return stride != 0; })) {
      values.insert(values.end(), strides.begin(), strides.end());
    }
  }
  if (plan.pack > 1) values.push_back(plan.examples);
  CheckIntact(values.size() < plan.parameters.size());
  for (const std::string& parameter : std::span(plan.parameters).last(values.size() + 1)) {
    CheckIntact(parameter.size() == sizeof(uint64_t));
  }
  return values;
}

// The bytes from the start of a buffer to the end of its last example.
int64_t Extent(const Buffer& buffer, const std::vector<int64_t>& batch) {
  int64_t extent = buffer.bytes, step;
  for (size_t axis = 0; axis < batch.size(); ++axis) {
    CheckIntact(!__builtin_mul_overflow(batch[axis] - 1, buffer.strides[axis], &step) &&
                !__builtin_add_overflow(extent, step, &extent));
  }
  return extent;
}

// A cubin holds all the constants of the headers that its source included, which may be a thousand,
// and only their names tell them from variables. jaxkern/_ptx/variables.py knows the same ones.
bool IsConstant(std::string_view symbol) {
  auto starts = [&](std::string_view prefix) { return symbol.starts_with(prefix); };
  if (!starts("_ZN")) {
    return std::ranges::any_of(
        std::array{"$str", "__unnamed_", "_ZTV", "__const_$", "__const$", "__cudart_", "___NV_"},
        starts);
  }
  symbol.remove_prefix(3);
  size_t length = 0;  // of the first namespace, which may only mark internal linkage
  size_t digits =
      std::from_chars(symbol.data(), symbol.data() + symbol.size(), length).ptr - symbol.data();
  if (symbol.substr(digits).starts_with("_INTERNAL_") && length <= symbol.size() - digits) {
    symbol.remove_prefix(digits + length);
  }
  return std::ranges::any_of(std::array{"4cuda3std", "4cuda3__", "4cuda3ptx", "4cuda5tiles", "3cub",
                                        "6thrust", "18cooperative_groups", "4__jk"},
                             starts);
}

}  // namespace

Plan::Plan(std::string_view record) {
  Reader in(record);
  int64_t version = in.Int();
  Check(version >= 1 && version <= kVersion, "this program holds a launch plan of version ",
        version, ", and this release reads versions 1 to ", kVersion, ". Upgrade jaxkern.");
  name = in.Bytes();
  symbol = in.Bytes();
  image_key = in.Bytes();
  grid = ReadDim3(in);
  block = ReadDim3(in);
  cluster = ReadDim3(in);
  shared = in.Int(0, kIntMax);
  cooperative = in.Bool();
  writes_variables = in.Bool();
  attributes = in.List(
      [&] { return std::array<int, 2>{int(in.Int(0, kIntMax)), int(in.Int(-1, kIntMax))}; });
  parameters = in.List([&] { return std::string(in.Bytes()); });

  batch = in.List([&] { return in.Int(1); });
  examples = Product(batch);
  batch_dimension = in.Int(kLoop, 2);
  CheckIntact(batch_dimension == kLoop ||
              (!parameters.empty() && parameters.back().size() == sizeof(int64_t)));

  buffers = in.List([&] {
    Buffer buffer{std::string(in.Bytes()),
                  std::string(in.Bytes()),
                  in.Int(1, 16),
                  Buffer::Access(in.Int(Buffer::kInput, Buffer::kInitialised)),
                  in.Int(),
                  in.Int(),
                  in.List([&] { return in.Int(); })};
    CheckIntact(buffer.strides.size() == batch.size());
    return buffer;
  });
  auto read_buffer = [&] { return in.Int(0, std::ssize(buffers) - 1); };
  auto read_slot = [&](int64_t bytes) {
    int64_t buffer = read_buffer(), parameter = in.Int(0, std::ssize(parameters) - 1);
    return Slot{buffer, parameter, in.Int(0, std::ssize(parameters[parameter]) - bytes)};
  };
  slots = in.List([&] { return read_slot(sizeof(void*)); });
  symbols = in.List([&] { return Symbol{read_buffer(), std::string(in.Bytes())}; });
  tensor_maps = in.List([&] {
    TensorMap map{read_slot(kTensorMapBytes), in.Int(0, kIntMax), in.Int(0, kIntMax),
                  in.List([&] { return uint64_t(in.Int(1)); }),
                  in.List([&] { return uint32_t(in.Int(1, kIntMax)); })};
    int64_t bytes = buffers[map.slot.buffer].element_size;
    for (int64_t size : map.dims) CheckIntact(!__builtin_mul_overflow(bytes, size, &bytes));
    CheckIntact(bytes == buffers[map.slot.buffer].bytes && map.box.size() == map.dims.size() &&
                !map.dims.empty() && map.dims.size() <= 5);
    return map;
  });

  int64_t longest = batch_dimension == 0 ? kIntMax : 0xffff;
  examples_per_launch = batch_dimension == kLoop ? 1 : longest;
  if (version >= 2) {
    examples_per_launch = in.Int(1, examples_per_launch);
    pack = in.Int(1, 1024);
    written = in.List([&] { return std::string(in.Bytes()); });
    stack = in.Int(0, kIntMax);
    rehearsal = in.Bool();
    if (in.Bool()) CheckIntact(open.emplace(in).levels() == batch.size());
    peers = in.Int(1);
    is_manual = in.Bool();
  }
  CheckIntact(batch_dimension == kLoop || grid[batch_dimension] * examples_per_launch <= longest);
  in.Finish();
}

Plan Plan::Opened(ffi::RemainingArgs operands, ffi::RemainingRets results,
                  const Transfers& transfers) const {
  open->Start(operands, results, transfers);
  Plan plan = *this;
  plan.batch = open->Real(open->Room(operands, results), operands, transfers);
  plan.examples = Product(plan.batch);
  if (!plan.examples) return plan;
  for (Buffer& buffer : plan.buffers) {
    buffer.strides = open->Strides(buffer.place().In(operands, results), buffer.strides);
  }
  if (batch_dimension != kLoop) plan.batch_parameters = BatchParameters(plan);
  return plan;
}

std::span<char> Plan::Find(const Buffer& buffer, ffi::RemainingArgs operands,
                           ffi::RemainingRets results) const {
  ffi::AnyBuffer memory = buffer.place().In(operands, results);
  size_t extent = Extent(buffer, batch);
  CheckIntact(extent <= memory.size_bytes());
  return {static_cast<char*>(memory.untyped_data()), extent};
}

int64_t Plan::Offset(const Buffer& buffer, int64_t example) const {
  int64_t offset = 0;
  for (size_t axis = batch.size(); example > 0 && axis-- > 0; example /= batch[axis]) {
    offset += example % batch[axis] * buffer.strides[axis];
  }
  return offset;
}

bool Plan::Resets(std::string_view variable) const {
  if (!writes_variables || std::ranges::count(symbols, variable, &Symbol::name)) return false;
  if (std::ranges::count(written, "*")) return !IsConstant(variable);
  return std::ranges::count(written, variable);
}

}  // namespace jaxkern
