# A project of its own, because a failure of enable_language cannot be caught.
cmake_minimum_required(VERSION 3.26)
project(probe LANGUAGES CXX CUDA)

if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 12.4)
  message(FATAL_ERROR "nvcc is ${CMAKE_CUDA_COMPILER_VERSION}, not 12.4 or later")
endif()
find_package(CUDAToolkit REQUIRED)
add_library(probe SHARED probe.cu)
set_target_properties(probe PROPERTIES CUDA_STANDARD 20 CUDA_STANDARD_REQUIRED ON)
target_link_libraries(probe PRIVATE CUDA::cudart_static)
