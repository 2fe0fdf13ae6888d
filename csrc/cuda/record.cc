// Speaks to XLA's record stage.
#include "cuda/record.h"

#include <algorithm>

#include "target.h"

namespace jaxkern::cuda {
namespace {

const abi::Api* introduced = nullptr;

const abi::Api& Extended(const XLA_FFI_Api* api) { return *reinterpret_cast<const abi::Api*>(api); }

XLA_FFI_ByteSpan Span(std::string_view text) { return {text.data(), text.size()}; }

void CheckXla(const abi::Api& api, XLA_FFI_Error* error, const auto&... doing) {
  if (!error) return;
  abi::ErrorDetails details{.error = error};
  api.describe_error(&details);
  std::string message = details.message;
  XLA_FFI_Error_Destroy_Args destroyed{XLA_FFI_Error_Destroy_Args_STRUCT_SIZE, nullptr, error};
  api.destroy_error(&destroyed);
  Fail(doing..., " failed: ", message, ". JAXKERN_RECORD=0 avoids XLA's record stage.");
}

const abi::RecordExtension& FindExtension(const abi::Api& api, const void* context) {
  abi::Search search{.context = context};
  CheckXla(api, api.find_extension(&search), "looking for the record stage");
  const abi::RecordExtension* found = search.found;
  Check(found && found->major == 0 && (found->minor == 1 || found->minor == 5),
        "this build of XLA has an unknown record stage. Set JAXKERN_RECORD=0.");
  return *found;
}

XLA_FFI_DEFINE_HANDLER(kNothing,
                       [](ffi::RemainingArgs, ffi::RemainingRets) { return ffi::Error::Success(); },
                       ffi::Ffi::Bind().RemainingArgs().RemainingRets(),
                       {ffi::Traits::kCmdBufferCompatible});
XLA_FFI_Handler* nothing = kNothing;

}  // namespace

Recorder::Recorder(Invocation invocation)
    : api_(Extended(invocation.api)), extension_(FindExtension(api_, invocation.context)) {}

void Recorder::Launch(const Plan& plan, const Node& node, LastNode& last) const {
  abi::RecordFrame& frame = *extension_.frame;
  static constexpr abi::Argument kNone{};  // XLA refuses a null list, even an empty one.
  abi::Arguments arguments{node.parameters.empty() ? &kNone : node.parameters.data(),
                           std::ssize(node.parameters)};
  std::string bytes;
  for (const abi::Argument& parameter : node.parameters) {
    bytes.append(static_cast<const char*>(parameter.data), parameter.size);
  }
  CheckIntact(*frame.count == (frame.is_update ? 1 : 0));
  if (!frame.is_update) {
    frame.commands[0] = Create(plan, node, arguments);
    *frame.count = 1;
  } else if (frame.commands[0] != last.command || bytes != last.parameters) {
    last = {};
    CheckXla(api_, frame.calls->update(frame.context, frame.commands[0], &arguments),
             "updating the graph's node for ", plan.name);
  }
  last = {frame.commands[0], std::move(bytes)};
}

abi::Command Recorder::Create(const Plan& plan, const Node& node,
                              const abi::Arguments& arguments) const {
  abi::RecordFrame& frame = *extension_.frame;
  abi::Dims dims{};
  std::ranges::copy(node.grid, dims.grid);
  std::ranges::copy(plan.block, dims.block);
  abi::Command command = nullptr;
  XLA_FFI_Error* error;
  // XLA itself orders the node after the commands that this call depends on.
  if (extension_.minor == 1) {
    std::string_view cubin = node.cubin();
    error = frame.calls->create_from_image(frame.context, plan.symbol.c_str(), cubin.data(),
                                           cubin.size(), abi::kCubin, dims, plan.shared, node.waits,
                                           &arguments, nullptr, 0, &command);
  } else {
    abi::Function function{.handle = node.function, .name = Span(plan.symbol)};
    abi::LaunchParameters launch{
        .dims = dims, .shared = plan.shared, .is_dependent = node.waits, .arguments = &arguments};
    error =
        frame.calls->create_from_function(frame.context, &function, &launch, nullptr, 0, &command);
  }
  CheckXla(api_, error, "adding a node for ", plan.name, " to the graph");
  return command;
}

void Recorder::LeaveToCapture() const {
  abi::RecordFrame& frame = *extension_.frame;
  CheckXla(api_, frame.calls->ask_for_capture(frame.context), "asking XLA to capture a launch");
}

XLA_FFI_Error* Introduce(XLA_FFI_CallFrame* frame) {
  introduced = frame->api ? &Extended(frame->api) : nullptr;
  return kNothing(frame);
}

bool RegisterRecording(std::string_view name, std::string_view filler) {
  if (!introduced) return false;
  const abi::Api& api = *introduced;
  int minor = api.version.minor_version;
  if (api.version.major_version != 0 || (minor != 4 && minor != 5)) return false;
  auto add = [&](std::string_view as, const Target& target) {
    abi::Registration registration{.name = Span(as),
                                   .platform = Span("CUDA"),
                                   .instantiate = target.instantiate,
                                   .prepare = nullptr,
                                   .initialize = target.initialize,
                                   .execute = target.execute,
                                   .record = target.record};
    CheckXla(api, api.register_handler(&registration), "registering ", as);
  };
  add(filler, Target{.execute = kNothing, .record = InRecordStage<nothing>});
  for (const Target& target : Targets()) {
    if (target.record && target.name == name) add(name, target);
  }
  return true;
}

}  // namespace jaxkern::cuda
