// The binary interface of XLA's record stage. The oldest jaxlib, whose headers a wheel is built
// against, has none of it, and it changes between releases. So only what is used is declared here,
// for the two versions that have run on a GPU: 0.1 (jaxlib 0.11.2) and 0.5 (jaxlib 0.12.1).
#pragma once

#include <cstddef>
#include <cstdint>

#include "xla/ffi/api/c_api.h"

namespace jaxkern::cuda::abi {

constexpr int64_t kRecordExtension = 128;

// Most structs start with their size, and with a list of extensions that we leave empty.
struct Head {
  size_t size;
  void* extensions = nullptr;
};

struct Dims {
  int32_t grid[3], block[3], cluster[3];
};

struct Argument {
  const void* data;
  int64_t size;
  int32_t kind = 1;  // bytes on the host, which XLA copies
};

struct Arguments {
  const Argument* first;
  int64_t count;
};

// Version 0.5 takes a function that we have loaded.
struct Function {
  Head head{sizeof(Function)};
  const void* registered = nullptr;
  void* handle;
  XLA_FFI_ByteSpan name;
};

struct LaunchParameters {
  Head head{sizeof(LaunchParameters)};
  Dims dims;
  uint32_t shared;
  int32_t is_dependent;
  const Arguments* arguments;
};

using Command = const void*;
using CreateFromFunction = XLA_FFI_Error*(void* context, const Function*, const LaunchParameters*,
                                          const Command* after, uint32_t after_count, Command*);
// Version 0.1 loads a cubin by itself.
constexpr int32_t kCubin = 1;
using CreateFromImage = XLA_FFI_Error*(void* context, const char* symbol, const void* image,
                                       int64_t size, int32_t format, Dims, uint32_t shared,
                                       int32_t is_dependent, const Arguments*, const Command* after,
                                       uint32_t after_count, Command*);

struct RecordCalls {
  union {
    CreateFromImage* create_from_image;
    CreateFromFunction* create_from_function;
  };
  XLA_FFI_Error* (*update)(void* context, Command, const Arguments*);
  void* copies[2];
  XLA_FFI_Error* (*ask_for_capture)(void* context);
};

struct RecordFrame {
  void* context;
  const RecordCalls* calls;
  int32_t is_update;
  Command* commands;
  int64_t* count;
  int64_t capacity;
};

struct RecordExtension {
  size_t size;
  int64_t type;
  int32_t major, minor;
  const void* next;
  RecordFrame* frame;
};

struct Search {
  Head head{sizeof(Search)};
  const void* context;
  int64_t type = kRecordExtension;
  const RecordExtension* found = nullptr;
};

struct Registration {
  Head head{sizeof(Registration)};
  XLA_FFI_ByteSpan name, platform;
  XLA_FFI_Handler *instantiate, *prepare, *initialize, *execute, *record;
  uint32_t traits = 0;  // XLA also asks `execute` for them.
};

struct ErrorDetails {
  Head head{sizeof(ErrorDetails)};
  XLA_FFI_Error* error;
  const char* message = nullptr;
  int32_t code = 0;
};

// XLA_FFI_Api, from version 0.4 on.
struct Api {
  Head head;
  XLA_FFI_Api_Version version;
  const void* internal;
  void* create_error;
  void (*describe_error)(ErrorDetails*);
  void (*destroy_error)(XLA_FFI_Error_Destroy_Args*);
  XLA_FFI_Error* (*register_handler)(Registration*);
  void* others[14];
  XLA_FFI_Error* (*find_extension)(Search*);
};

}  // namespace jaxkern::cuda::abi
