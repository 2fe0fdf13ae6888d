# Builds jaxkern._native: the FFI handlers for the GPU and the PTX interpreter for the CPU.
cmake_minimum_required(VERSION 3.20)
project(jaxkern LANGUAGES CXX)

option(JAXKERN_WERROR "Treat warnings as errors" OFF)
set(JAXKERN_SANITIZE "" CACHE STRING "Sanitizers to build with, such as address,undefined")

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module
             OPTIONAL_COMPONENTS Development.SABIModule)

# Headers come from installed Python packages, wherever on sys.path they are.
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c "import sys; print(';'.join(filter(None, sys.path)), end='')"
  OUTPUT_VARIABLE PYTHON_PATH COMMAND_ERROR_IS_FATAL ANY)
find_package(nanobind CONFIG REQUIRED HINTS ${PYTHON_PATH} PATH_SUFFIXES nanobind/cmake)
find_path(XLA_INCLUDE_DIR xla/ffi/api/ffi.h HINTS ${PYTHON_PATH} PATH_SUFFIXES jaxlib/include
          NO_DEFAULT_PATH REQUIRED)
find_path(CUDA_INCLUDE_DIR cuda.h HINTS ${PYTHON_PATH} PATHS ENV CUDA_HOME /usr/local/cuda
          PATH_SUFFIXES nvidia/cu13/include nvidia/cuda_runtime/include include REQUIRED)

file(GLOB SHIM_SOURCES CONFIGURE_DEPENDS csrc/*.cc csrc/cuda/*.cc)
file(GLOB INTERPRETER_SOURCES CONFIGURE_DEPENDS csrc/cpu/*.cc)
nanobind_add_module(_native STABLE_ABI NOMINSIZE NB_SUPPRESS_WARNINGS
                    ${SHIM_SOURCES} ${INTERPRETER_SOURCES})
target_include_directories(_native PRIVATE csrc)
target_include_directories(_native SYSTEM PRIVATE ${XLA_INCLUDE_DIR} ${CUDA_INCLUDE_DIR})
target_link_libraries(_native PRIVATE ${CMAKE_DL_LIBS})
target_compile_options(_native PRIVATE -O2 -Wall -Wextra $<$<BOOL:${JAXKERN_WERROR}>:-Werror>)

# PTX has wrapping integers, and fuses only where it says so. Rounding modes are set outside the
# functions that compute, so those need no -frounding-math, which would keep them from vectorising.
set_source_files_properties(${INTERPRETER_SOURCES} PROPERTIES
                            COMPILE_OPTIONS "-ffp-contract=off;-fwrapv;-fno-math-errno;-fno-trapping-math")

if(JAXKERN_SANITIZE)
  target_compile_options(_native PRIVATE -fsanitize=${JAXKERN_SANITIZE} -fno-sanitize-recover=all -g1)
  target_link_options(_native PRIVATE -fsanitize=${JAXKERN_SANITIZE})
endif()

install(TARGETS _native LIBRARY DESTINATION jaxkern)
