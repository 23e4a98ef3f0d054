cmake_minimum_required(VERSION 3.20)
project(surefoot LANGUAGES CXX)

option(SUREFOOT_SANITIZE "Build with the address and undefined-behaviour sanitizers" OFF)
option(SUREFOOT_EXTENSION "Build the Python extension" ON)
option(SUREFOOT_KERNEL_CHECK "Build kernel_check, which tests the kernels without Python" OFF)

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

add_library(baseline OBJECT
  csrc/ops/spec_decode.cpp csrc/dispatch.cpp csrc/ops/ngram.cpp csrc/ops/input_batch.cpp
  csrc/runtime/kernel.cpp csrc/runtime/pool.cpp csrc/runtime/stream.cpp)
set(core_objects $<TARGET_OBJECTS:baseline>)

# Call this from the oldest instruction set to the newest. Of several copies of an inline library function the
# linker keeps the first, which must be one that every caller's processor can run.
macro(add_isa name sources)
  add_library(${name} OBJECT ${sources})
  target_compile_definitions(${name} PRIVATE SUREFOOT_ISA=${name} SUREFOOT_SIMD_HEADER="simd/${name}.h")
  target_compile_options(${name} PRIVATE ${ARGN})
  list(APPEND core_objects $<TARGET_OBJECTS:${name}>)
endmacro()

# Only the kernels that read weights gain from a bfloat16 dot product. Its set takes the others from avx512.
set(weight_kernels csrc/ops/kernel_set.cpp csrc/ops/gemm.cpp)
set(float_kernels
  ${weight_kernels} csrc/ops/paged_attention.cpp csrc/ops/mla.cpp
  csrc/ops/lora.cpp csrc/ops/linear_attention.cpp csrc/ops/sparse_attention.cpp)
set(integer_kernels csrc/ops/integer_gemm.cpp)

add_isa(portable "${float_kernels};${integer_kernels}")
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2_flags -mavx2 -mfma -mf16c)
  set(avx512_flags ${avx2_flags} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  add_isa(avx2 "${float_kernels};${integer_kernels}" ${avx2_flags})
  add_isa(avx512 "${float_kernels}" ${avx512_flags})
  add_isa(avx512_vnni "${integer_kernels}" ${avx512_flags} -mavx512vnni)
  add_isa(avx512_bf16 "${weight_kernels}" ${avx512_flags} -mavx512bf16 -DSUREFOOT_BASE_ISA=avx512)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_isa(neon "${float_kernels};${integer_kernels}")
  add_isa(neon_dot "${integer_kernels}" -march=armv8.2-a+dotprod)
endif()
add_library(core STATIC ${core_objects})
target_link_libraries(core PUBLIC Threads::Threads)

# For a target of many small files, most of whose time goes on one header. A compiler cache would not take the result.
function(share_header target header)
  if(NOT CMAKE_CXX_COMPILER_LAUNCHER)
    target_precompile_headers(${target} PRIVATE ${header})
  endif()
endfunction()

if(SUREFOOT_EXTENSION)
  find_package(Python 3.11 COMPONENTS Interpreter Development.Module REQUIRED)
  find_package(nanobind CONFIG REQUIRED)
  file(GLOB bindings CONFIGURE_DEPENDS csrc/bindings/*.cpp)
  nanobind_add_module(_native NB_SUPPRESS_WARNINGS NOSTRIP ${bindings})
  target_link_libraries(_native PRIVATE core)
  share_header(_native csrc/bindings/operands.h)
  set_target_properties(nanobind-static PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
  install(TARGETS _native LIBRARY DESTINATION surefoot/backends/cpu)
endif()

if(SUREFOOT_KERNEL_CHECK)
  file(GLOB checks CONFIGURE_DEPENDS tests/native/*.cpp)
  add_executable(kernel_check ${checks})
  target_link_libraries(kernel_check PRIVATE core)
  share_header(kernel_check tests/native/harness.h)
endif()
