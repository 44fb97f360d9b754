# subgd_fast._cuda. It needs nvcc, and no GPU, to be built.
set(kernel_sources descent.cu step.cu)

if(SUBGD_CUDA_SHIM)
  set_source_files_properties(${kernel_sources} PROPERTIES LANGUAGE CXX COMPILE_OPTIONS
                                                           "-xc++;-Wno-unknown-pragmas")
  set_source_files_properties(module.cpp PROPERTIES COMPILE_OPTIONS -O0)  # for the time it takes
  include_directories(${SUBGD_CUDA_SHIM})
else()
  if(NOT SUBGD_CUDA OR SUBGD_SANITIZE)
    return()
  endif()
  include(CheckLanguage)
  check_language(CUDA)
  if(NOT CMAKE_CUDA_COMPILER)
    message(STATUS "No working nvcc: building without the CUDA module.")
    return()
  endif()
  enable_language(CUDA)
  if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 11.8)
    message(STATUS "nvcc is older than 11.8: building without the CUDA module.")
    return()
  endif()
  # Machine code for the A100 and the H100, and PTX for later ones.
  set(CMAKE_CUDA_ARCHITECTURES 80-real 90)
  set(CMAKE_CUDA_STANDARD 17)
  set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
  add_compile_options($<$<COMPILE_LANGUAGE:CUDA>:-lineinfo>)
endif()

pybind11_add_module(_cuda NO_EXTRAS module.cpp ${kernel_sources})
target_include_directories(_cuda PRIVATE ..)
target_link_libraries(_cuda PRIVATE specs)
