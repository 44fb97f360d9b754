cmake_minimum_required(VERSION 3.18)
project(subgd_fast LANGUAGES CXX)

option(SUBGD_PYTHON "Build the Python extension" ON)
option(SUBGD_NATIVE_TESTS "Build the stand-alone kernel tests" OFF)
option(SUBGD_CUDA "Build the CUDA module if nvcc is found" ON)
set(SUBGD_SANITIZE "" CACHE STRING "Sanitizers to build with, such as address,undefined")
set(SUBGD_CUDA_SHIM "" CACHE PATH "Headers against which to build the CUDA module for the host")

if(NOT CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang")
  message(FATAL_ERROR "The kernels use the vector extensions of GCC and Clang.")
endif()
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
include_directories(csrc)
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-fno-math-errno>")
if(CMAKE_SYSTEM_NAME STREQUAL "Linux")
  # A small step makes hundreds of calls into Python.
  add_compile_options($<$<COMPILE_LANGUAGE:CXX>:-fno-plt>)
endif()
if(SUBGD_SANITIZE)
  add_compile_options(-O1 -g1 -fsanitize=${SUBGD_SANITIZE} -fno-sanitize-recover=all)
  add_link_options(-fsanitize=${SUBGD_SANITIZE})
endif()

set(cpu_sources descent dispatch evaluator fleet gauss_newton graph hessian indexed_outputs
                jacobians layers losses noise passes products step sweep systems team)
list(TRANSFORM cpu_sources REPLACE ".+" "csrc/cpu/\\0.cpp")
add_library(subgd_cpu STATIC ${cpu_sources})

# Compiles kernels.cpp for one instruction set. Its flags must reach no other file.
function(add_variant name)
  string(TOUPPER ${name} macro)
  add_library(kernels_${name} OBJECT csrc/cpu/kernels.cpp)
  target_compile_options(kernels_${name} PRIVATE ${ARGN})
  target_compile_definitions(kernels_${name} PRIVATE SUBGD_ISA=${name} SUBGD_ISA_${macro})
  target_sources(subgd_cpu PRIVATE $<TARGET_OBJECTS:kernels_${name}>)
  target_compile_definitions(subgd_cpu PRIVATE SUBGD_HAS_${macro})
endfunction()

add_variant(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_variant(avx2 -mavx2 -mfma -mf16c)
  # GCC 12 warns about its own AVX-512 header.
  add_variant(avx512 -mavx512f -mfma -mf16c
              "$<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized;-Wno-uninitialized>")
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_variant(neon)
endif()

# On Linux, libgomp.so.1 resolves to the copy that torch has loaded, so both share one thread pool.
# Clang would choose its own runtime. On macOS a second one beside torch's aborts the process.
if(NOT APPLE)
  if(CMAKE_CXX_COMPILER_ID STREQUAL "Clang")
    find_library(SUBGD_GOMP libgomp.so.1)
  endif()
  if(SUBGD_GOMP)
    set(openmp ${SUBGD_GOMP})
  else()
    find_package(OpenMP COMPONENTS CXX)
    if(OpenMP_CXX_FOUND)
      set(openmp OpenMP::OpenMP_CXX)
    endif()
  endif()
endif()
if(openmp)
  target_link_libraries(subgd_cpu PUBLIC ${openmp})
  target_compile_definitions(subgd_cpu PUBLIC SUBGD_OPENMP)
else()
  message(WARNING "Building without OpenMP: the kernels will run on one thread.")
endif()

# A Python module. Each file that includes pybind11 takes about ten seconds on its own, so a
# module's files are compiled as one.
function(add_module name)
  pybind11_add_module(${name} NO_EXTRAS ${ARGN} ${PROJECT_SOURCE_DIR}/csrc/python/specs.cpp)
  set_target_properties(${name} PROPERTIES UNITY_BUILD ON)
  if(SUBGD_SANITIZE)  # optimizing instrumented pybind11 code takes minutes
    target_compile_options(${name} PRIVATE -O0)
  endif()
endfunction()

if(SUBGD_PYTHON)
  find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
  find_package(pybind11 CONFIG REQUIRED)
  add_module(_cpu csrc/python/module.cpp csrc/python/networks.cpp csrc/python/tensors.cpp)
  target_link_libraries(_cpu PRIVATE subgd_cpu)
  add_subdirectory(kernels/cuda)
endif()

if(SUBGD_NATIVE_TESTS)
  add_executable(test_kernels tests/native/test_kernels.cpp)
  target_link_libraries(test_kernels PRIVATE subgd_cpu)
endif()
