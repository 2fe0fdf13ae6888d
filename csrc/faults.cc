// The words for a kernel's fault.
#include "faults.h"

#include <algorithm>

#include "fail.h"

namespace jaxkern {
namespace {

constexpr const char* kVerbs[] = {"read", "write", "atomic write"};

int64_t ElementSize(const Label& label, int64_t access_bytes) {
  return label.is_buffer ? label.element_size : std::min(label.element_size, access_bytes);
}

std::string DescribeSize(const Label& label, uint64_t size, int64_t access_bytes, bool batched) {
  int64_t element = ElementSize(label, access_bytes);
  if (label.name.empty()) return Concat("which has ", size, " bytes");
  if (label.is_buffer) {
    return Concat("but `", label.name, "` has ", size / element, " elements of ", label.kind,
                  batched ? " in each example" : "");
  }
  return Concat("but `", label.name, "` has ", size / element, " elements of ", element, " bytes (",
                size, " bytes of ", label.kind, ")");
}

std::string NameExample(int64_t example, const std::vector<int64_t>& batch) {
  if (batch.empty()) return "";
  std::string indices;
  for (size_t axis = batch.size(); axis-- > 0; example /= batch[axis]) {
    indices.insert(0, Concat(axis ? ", " : "", axis ? example % batch[axis] : example));
  }
  return Concat(", vmap example ", batch.size() > 1 ? Concat("(", indices, ")") : indices);
}

}  // namespace

std::string NameElement(const Label& label, int64_t offset, int64_t access_bytes) {
  if (label.name.empty()) return Concat("byte ", offset, " of ", label.kind);
  int64_t size = ElementSize(label, access_bytes), rest = (offset % size + size) % size;
  return Concat(label.name, "[", offset / size - (offset % size < 0), "]",
                rest ? Concat(" plus ", rest, " bytes") : "");
}

std::string NameAttempt(const Attempt& attempt, const Label& label, int64_t offset) {
  return Concat(kVerbs[attempt.kind], " of ", attempt.bytes, attempt.bytes > 1 ? " bytes" : " byte",
                " at ", NameElement(label, offset, attempt.element_bytes));
}

std::string DescribeMiss(const Attempt& attempt, const Label& label, int64_t offset, uint64_t size,
                         bool writable, bool batched) {
  std::string what = NameAttempt(attempt, label, offset);
  if (uint64_t(offset) > size || size - offset < attempt.bytes) {
    return Concat("out-of-bounds ", what, ", ",
                  DescribeSize(label, size, attempt.element_bytes, batched), ". Check the index",
                  label.kind.starts_with("dynamic") ? ", and `shared` in the launch." : ".");
  }
  if (offset % attempt.alignment) return DescribeMisaligned(attempt, label, offset, size);
  if (attempt.kind == Attempt::kRead || writable) return "";
  if (!label.is_buffer) return Concat(what, ", which is ", label.kind, " and read-only.");
  return Concat("write to an input: ", what, ", where `", label.name, "` has ",
                size / label.element_size,
                " elements. To change it, pass jk.inout for a pointer that is not const.");
}

std::string DescribeMisaligned(const Attempt& attempt, const Label& label, int64_t offset,
                               uint64_t size) {
  return Concat("misaligned ", NameAttempt(attempt, label, offset), ", byte ", offset, " of ", size,
                ". Its address must be a multiple of ", attempt.alignment, ".");
}

std::string DescribeStray(Attempt::Kind kind, Stray stray, std::string_view where) {
  std::string start = Concat("out-of-bounds ", kVerbs[kind], " ");
  constexpr char kAdvice[] = " Check the pointer and its index.";
  switch (stray) {
    case Stray::kNull:
      return Concat(start, "through a null pointer, at address ", where, ".");
    case Stray::kShared:
      return Concat(start, "at ", where, ", which is in no shared variable.", kAdvice);
    case Stray::kReturned:
      return start + "of the local memory of a function that has returned.";
    case Stray::kFreed:
      return start + "of memory that has been freed.";
    default:
      return Concat(start, "through a wild pointer: ", where, " is in no argument or variable.",
                    kAdvice);
  }
}

std::string DescribeAssertion(std::string_view condition) {
  return Concat("assertion `", condition, "` failed.");
}

std::string DescribeBadCall(uint64_t address) {
  return Concat("call through a ", address ? "wild" : "null", " function pointer, 0x", std::hex,
                address, ".");
}

void FailAt(const Scene& scene, std::string_view message) {
  Fail("kernel ", scene.kernel,
       scene.file.empty() ? "" : Concat(" at ", scene.file, ":", scene.line), ", block ",
       Triple(scene.block), ", thread ", Triple(scene.thread),
       NameExample(scene.example, scene.batch), ":",
       scene.text.empty() ? "" : Concat("\n    line ", scene.line, " | ", scene.text), "\n  ",
       message);
}

std::string Triple(const std::array<uint32_t, 3>& index) {
  return Concat("(", index[0], ", ", index[1], ", ", index[2], ")");
}

}  // namespace jaxkern
