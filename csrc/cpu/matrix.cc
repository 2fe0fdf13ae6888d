// The tensor cores' instructions: mma, wmma, ldmatrix, stmatrix and movmatrix.
#include <cstring>

#include "cpu/access.h"
#include "cpu/float.h"
#include "fail.h"

namespace jaxkern::cpu {
namespace {

struct Shape {
  int m, n, k;
};

// A matrix spread over a warp. It is cut into tiles of 8 rows. Four lanes hold a row of a tile,
// each one run of elements, and a lane's registers go through the tiles. B is kept transposed.
struct Fragment {
  enum Role { kA, kB, kAccumulator };

  Fragment(Role role, Shape shape, Type type)
      : type(type),
        rows(role == kB ? shape.n : shape.m),
        columns(role == kAccumulator ? shape.n : shape.k),
        run(role == kAccumulator ? 2 : std::max(32 / type.bits, 1)),
        rows_first(role != kB) {}

  int Tiles() const { return rows / 8 * (columns / (4 * run)); }
  int Registers() const { return Tiles() * run * type.bits / std::max(type.bits, 32); }

  // The row and the column at which a lane's run in a tile starts.
  std::pair<int, int> Start(int tile, int lane) const {
    int down = rows / 8, across = columns / (4 * run);
    int row = rows_first ? tile % down : tile / across;
    int column = rows_first ? tile / down : tile % across;
    return {8 * row + lane / 4, (4 * column + lane % 4) * run};
  }

  // The bytes of a lane's element, which narrow ones share.
  char* Bytes(const Warp& w, int lane, int element) const {
    int size = type.wide() ? 8 : 4, byte = element * type.bits / 8;
    return w.Get<char>(registers[byte / size]) + lane * size + byte % size;
  }

  // Calls `visit` with the lane and the number of each element, and its index in the matrix.
  template <class Visit>
  void ForEach(Visit visit) const {
    for (int tile = 0; tile < Tiles(); ++tile) {
      for (int lane = 0; lane < kLanes; ++lane) {
        auto [row, column] = Start(tile, lane);
        for (int i = 0; i < run; ++i) visit(lane, tile * run + i, row * columns + column + i);
      }
    }
  }

  Type type;
  int rows, columns, run;
  bool rows_first;
  std::vector<Value> registers;
};

Shape TakeShape(Binder& b) {
  for (int m : {8, 16, 32}) {
    for (int n : {8, 16, 32}) {
      for (int k = 4; k <= 256 && m * n <= 256; k *= 2) {
        if (b.Take(Concat("m", m, "n", n, "k", k))) return {m, n, k};
      }
    }
  }
  b.Refuse();
}

// wmma's fragments of halves have more registers than they need, and repeat their content.
Fragment BindFragment(Binder& b, size_t operand, Fragment fragment, bool written) {
  const Operand& vector = b[operand];
  size_t needed = fragment.Registers(), count = std::max<size_t>(vector.items.size(), 1);
  b.Require(needed && (count == needed || (b.opcode() == "wmma" && count == 8 && 8 % needed == 0)));
  const Type& type = fragment.type.wide() ? kB64 : kB32;
  for (const Operand& item : b.Items(vector, count)) {
    fragment.registers.push_back(written ? b.Output(item, type) : b.Read(item, type));
  }
  return fragment;
}

void RequireWholeWarp(const Warp& w, Mask lanes) {
  if (lanes == kAllLanes) return;
  w.Fault(First(lanes), Concat("a matrix instruction needs all 32 threads of a warp, but only ",
                               std::popcount(lanes), " execute it."));
}

void Unpack(const Warp& w, const Fragment& fragment, double* matrix) {
  const Type& type = fragment.type;
  auto convert = [&](auto to_double) {
    fragment.ForEach([&](int lane, int element, int index) {
      const char* bytes = fragment.Bytes(w, lane, element);
      uint64_t bits = 0;
      std::memcpy(&bits, bytes, (type.bits + 7) / 8);
      matrix[index] = to_double(bits >> element * type.bits % 8);
    });
  };
  int unused = 64 - type.bits;
  if (IsHalf(type)) return convert(FromHalf);
  if (IsBfloat(type)) return convert(FromBfloat);
  if (type.wide()) return convert(FromLane<double>);
  if (type == "f32") return convert(FromLane<float>);
  if (type == "tf32") return convert([](uint32_t x) { return FromLane<float>(x >> 13 << 13); });
  if (type.is_signed()) return convert([&](uint64_t x) { return int64_t(x << unused) >> unused; });
  convert([&](uint64_t x) { return x << unused >> unused; });
}

void Pack(const Warp& w, const Fragment& fragment, const double* matrix, bool saturates) {
  const Type& type = fragment.type;
  bool half = IsHalf(type);
  fragment.ForEach([&](int lane, int element, int index) {
    double x = matrix[index];
    uint64_t bits = type.wide()       ? ToLane(x)
                    : half            ? RoundTo(x, kHalf, Rounding::kNearest)
                    : type.is_float() ? ToLane(Canonical(float(x)))
                    : saturates       ? int64_t(std::clamp<double>(x, INT32_MIN, INT32_MAX))
                                      : int64_t(x);
    std::memcpy(fragment.Bytes(w, lane, element), &bits, type.bits / 8);
  });
}

// PTX leaves the order and the rounding of the sums open. Here they are rounded once.
struct Product {
  void operator()(Warp& w, Mask lanes) const {
    RequireWholeWarp(w, lanes);
    std::vector<double> left(a.rows * a.columns), right(b.rows * b.columns);
    double sums[256];
    Unpack(w, a, left.data());
    Unpack(w, b, right.data());
    Unpack(w, c, sums);
    auto accumulate = [&](auto add) {
      for (int k = 0; k < a.columns; ++k) {
        for (int i = 0; i < a.rows; ++i) {
          for (int j = 0; j < b.rows; ++j) {
            double& sum = sums[i * b.rows + j];
            sum = add(left[i * a.columns + k], right[j * a.columns + k], sum);
          }
        }
      }
    };
    if (exclusive_or) {
      accumulate([](double x, double y, double sum) { return sum + (x != y); });
    } else if (a.type.wide()) {
      accumulate([](double x, double y, double sum) { return std::fma(x, y, sum); });
    } else {
      accumulate([](double x, double y, double sum) { return x * y + sum; });
    }
    Pack(w, d, sums, saturates);
  }

  Fragment d, a, b, c;
  bool saturates, exclusive_or;
};

// mma and wmma.mma.
void BindProduct(Binder& b) {
  EmitConvergence(b);
  Shape shape = TakeShape(b);
  bool by_rows = !b.NeedOne({"row", "col"}), by_columns = b.NeedOne({"row", "col"});
  b.Require(b.opcode() == "wmma" || (by_rows && by_columns));
  std::vector<Type> types;
  while (b.PeekType()) types.push_back(b.TakeType());
  if (types.size() == 2) types.insert(types.begin() + 1, 2, {"f16", Type::kFloat, 16});
  b.Require(types.size() == 4 && types[1].bits == types[2].bits);
  for (const Type& type : {types[0], types[3]}) {
    b.Require(types[1].is_float() ? type == "f16" || type == "f32" || type == "f64"
                                  : type == "s32");
  }
  for (const Type& type : {types[1], types[2]}) {
    b.Require(!type.packed() && type.is_float() == types[0].is_float() &&
              (type.is_float() || type.bits <= 8));
  }
  if (types[1].wide()) b.Take("rn");
  bool exclusive_or = types[1] == "b1" && b.Take("popc") && b.NeedOne({"and", "xor"});
  bool saturates = types[0] == "s32" && b.Take("satfinite");
  b.Emit(Product{BindFragment(b, 0, {Fragment::kAccumulator, shape, types[0]}, true),
                 BindFragment(b, 1, {Fragment::kA, shape, types[1]}, false),
                 BindFragment(b, 2, {Fragment::kB, shape, types[2]}, false),
                 BindFragment(b, 3, {Fragment::kAccumulator, shape, types[3]}, false), saturates,
                 exclusive_or});
}

void Move(Warp& w, int lane, const Access& access, uint64_t address, char* bytes) {
  Target target = Locate(w, lane, access, address);
  if (access.kind == Access::kRead) {
    ReadBytes(w, lane, target, bytes, access.bytes);
  } else {
    WriteBytes(w, lane, target, bytes, access.bytes);
  }
}

// wmma.load and wmma.store.
void BindTile(Binder& b, bool loads) {
  auto role = Fragment::Role(std::min(b.NeedOne({"a", "b", "c", "d"}), 2));
  EmitConvergence(b);
  bool transposed = b.NeedOne({"row", "col"}) != (role == Fragment::kB);
  Shape shape = TakeShape(b);
  Space space = b.TakeSpace();
  Type type = b.TakeType();
  b.Require(type.bits >= 8 || !transposed);
  Fragment f = BindFragment(b, loads ? 0 : 1, {role, shape, type}, loads);
  // A run is one access where it is contiguous in memory and in a register.
  int step = transposed || type.bits >= 32 ? 1 : f.run;
  uint32_t bytes = step * type.bits / 8;
  Access access{b.ReadAddress(b[loads], space), loads ? Access::kRead : Access::kWrite, bytes,
                bytes, uint32_t(type.bits + 7) / 8};
  Value strides = b.size() > 2 ? b.Read(2, kB32) : b.Constant(transposed ? f.rows : f.columns);
  Declare(b, access, false);
  b.Emit([=](Warp& w, Mask lanes) {
    RequireWholeWarp(w, lanes);
    for (int tile = 0; tile < f.Tiles() * int(f.registers.size()) / f.Registers(); ++tile) {
      for (int lane = 0; lane < kLanes; ++lane) {
        auto [row, column] = f.Start(tile % f.Tiles(), lane);
        uint64_t base = LaneAddress(w, lane, access.address), stride = w.Get(strides)[lane];
        for (int i = 0; i < f.run; i += step) {
          uint64_t index = transposed ? (column + i) * stride + row : row * stride + column + i;
          Move(w, lane, access, base + index * type.bits / 8, f.Bytes(w, lane, tile * f.run + i));
        }
      }
    }
    w.block.races.order.Meet(w, lanes);
  });
}

void BindWmma(Binder& b) {
  int form = b.NeedOne({"load", "store", "mma"});
  form == 2 ? BindProduct(b) : BindTile(b, form == 0);
}

using Square = std::array<std::array<uint16_t, 8>, 8>;

Square Transpose(const Square& square) {
  Square transposed;
  for (int i = 0; i < 64; ++i) transposed[i / 8][i % 8] = square[i % 8][i / 8];
  return transposed;
}

// ldmatrix and stmatrix. A register holds one 8 x 8 matrix, and each lane names one row.
void BindRows(Binder& b) {
  bool loads = b.opcode() == "ldmatrix";
  EmitConvergence(b);
  b.NeedOne({"m8n8"});
  int count = 1 << b.NeedOne({"x1", "x2", "x4"});
  bool transposes = b.Take("trans");
  Access access{b.ReadAddress(b[loads], b.TakeSpace()), loads ? Access::kRead : Access::kWrite, 16,
                16, 2};
  b.TakeType({"b16"});
  std::vector<Value> registers;
  for (const Operand& item : b.Items(b[!loads], count)) {
    registers.push_back(loads ? b.Output(item, kB32) : b.Read(item, kB32));
  }
  b.Emit([=](Warp& w, Mask lanes) {
    RequireWholeWarp(w, lanes);
    Square squares[4];
    for (int i = 0; i < count && !loads; ++i) {
      std::memcpy(&squares[i], w.Get(registers[i]), sizeof(Square));
      if (transposes) squares[i] = Transpose(squares[i]);
    }
    for (int lane = 0; lane < 8 * count; ++lane) {
      Move(w, lane, access, LaneAddress(w, lane, access.address),
           reinterpret_cast<char*>(&squares[lane / 8][lane % 8]));
    }
    for (int i = 0; i < count && loads; ++i) {
      if (transposes) squares[i] = Transpose(squares[i]);
      std::memcpy(w.Get(registers[i]), &squares[i], sizeof(Square));
    }
    w.block.races.order.Meet(w, lanes);
  });
}

void BindTranspose(Binder& b) {
  EmitConvergence(b);
  b.Require(b.Take("m8n8") && b.Take("trans") && b.Take("b16"));
  Value from = b.Read(1, kB32), to = b.Output(b[0], kB32);
  b.Emit([=](Warp& w, Mask lanes) {
    RequireWholeWarp(w, lanes);
    Square square;
    std::memcpy(&square, w.Get(from), sizeof square);
    square = Transpose(square);
    std::memcpy(w.Get(to), &square, sizeof square);
  });
}

}  // namespace

Rules MatrixRules() {
  return {{"mma", BindProduct},
          {"wmma", BindWmma},
          {"ldmatrix", BindRows},
          {"stmatrix", BindRows},
          {"movmatrix", BindTranspose}};
}

}  // namespace jaxkern::cpu
