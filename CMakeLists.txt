cmake_minimum_required(VERSION 3.20)
project(surefoot LANGUAGES CXX)

option(SUREFOOT_SANITIZE "Build with the address and undefined-behaviour sanitizers" OFF)
option(SUREFOOT_EXTENSION "Build the Python extension" ON)
option(SUREFOOT_KERNEL_CHECK "Build kernel_check, which replays recorded calls of the ops without Python" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
find_package(Threads REQUIRED)

# A fused multiply-add that the compiler chooses could differ between tile shapes, so it may choose none.
add_compile_options(-ffp-contract=off -Wall -Wextra)
include_directories(csrc)
if(SUREFOOT_SANITIZE)
  add_compile_options(-fsanitize=address,undefined -fno-sanitize-recover=all -O1 -g1)
  add_link_options(-fsanitize=address,undefined)
  # The same checks without their messages, which take a quarter of the time to compile.
  add_compile_options(-fsanitize-undefined-trap-on-error)
endif()

# For a target of many small files, most of whose time goes on its headers. A compiler cache would not take the result.
function(share_headers target)
  if(NOT CMAKE_CXX_COMPILER_LAUNCHER)
    target_precompile_headers(${target} PRIVATE ${ARGN})
  endif()
endfunction()

# What every processor runs. Only module.cpp needs Python.
file(GLOB baseline_sources CONFIGURE_DEPENDS csrc/dispatch.cpp csrc/runtime/*.cpp csrc/bindings/*.cpp)
list(FILTER baseline_sources EXCLUDE REGEX "/module.cpp$")
add_library(baseline OBJECT ${baseline_sources})
share_headers(baseline csrc/bindings/operands.h)

# Call this from the oldest instruction set to the newest. Of several copies of an inline library function the
# linker keeps the first, which must be one that every caller's processor can run.
macro(add_isa name sources)
  add_library(${name} OBJECT ${${sources}})
  target_compile_definitions(${name} PRIVATE SUREFOOT_ISA=${name} SUREFOOT_SIMD_HEADER="simd/${name}.h")
  target_compile_options(${name} PRIVATE ${ARGN})
  if("${sources}" STREQUAL "all_ops")
    share_headers(${name} csrc/ops/common/rowwise.h)
  endif()
  list(APPEND isa_objects $<TARGET_OBJECTS:${name}>)
endmacro()

file(GLOB all_ops CONFIGURE_DEPENDS csrc/ops/*.cpp csrc/gemm/*.cpp)
# For an instruction set that only adds a dot product to another.
set(gemms_only csrc/ops/gemm.cpp)
set(gemms_and_attention ${gemms_only} csrc/ops/paged_attention.cpp)

add_isa(portable all_ops)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2_flags -mavx2 -mfma -mf16c)
  set(avx512_flags ${avx2_flags} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
    # GCC 12 warns about the deliberately undefined values inside its own AVX-512 headers.
    list(APPEND avx512_flags -Wno-uninitialized -Wno-maybe-uninitialized)
  endif()
  add_isa(avx2 all_ops ${avx2_flags})
  add_isa(avx_vnni gemms_only ${avx2_flags})
  add_isa(avx512 all_ops ${avx512_flags})
  add_isa(avx512_vnni gemms_only ${avx512_flags} -mavx512vnni)
  add_isa(avx512_bf16 gemms_and_attention ${avx512_flags} -mavx512bf16)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_isa(neon all_ops)
  add_isa(neon_dot gemms_only -march=armv8.2-a+dotprod)
endif()
# A library, so that it is linked after the baseline's objects and a program's own.
add_library(kernels STATIC ${isa_objects})
target_link_libraries(kernels PUBLIC Threads::Threads)

if(SUREFOOT_EXTENSION)
  find_package(Python 3.11 COMPONENTS Interpreter Development.Module REQUIRED)
  find_package(nanobind CONFIG REQUIRED)
  # nanobind's own part comes from the package nanobind-backend, so ours can keep to the stable ABI of Python 3.11.
  nanobind_add_module(_native BACKEND_MODULE nanobind_backend STABLE_ABI_VERSION 3.11 NB_SUPPRESS_WARNINGS NOSTRIP
                      csrc/bindings/module.cpp)
  target_link_libraries(_native PRIVATE baseline kernels)
  install(TARGETS _native LIBRARY DESTINATION surefoot/backends/cpu)
endif()

if(SUREFOOT_KERNEL_CHECK)
  add_executable(kernel_check tests/native/kernel_check.cpp)
  target_link_libraries(kernel_check PRIVATE baseline kernels)
endif()
