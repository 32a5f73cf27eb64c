# The CUDA back end, and the cuBLASLt engine where its header and library are found.
if(NOT EP_CUDA)
  return()
endif()

find_program(EP_NVCC nvcc HINTS ENV CUDA_HOME ENV CUDA_PATH PATHS /usr/local/cuda PATH_SUFFIXES bin)
if(NOT CMAKE_CUDA_COMPILER AND NOT DEFINED ENV{CUDACXX})
  if(NOT EP_NVCC)
    ep_skip(EP_CUDA "there is no CUDA back end: nvcc was not found (set CUDA_HOME)")
    return()
  endif()
  set(CMAKE_CUDA_COMPILER "${EP_NVCC}")
endif()

set(EP_CUDA_ARCHITECTURES "" CACHE STRING "Such as 80;90. Default: this machine's GPUs, else 90")
set(architectures ${EP_CUDA_ARCHITECTURES})
if(NOT architectures)
  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
                  OUTPUT_VARIABLE listing RESULT_VARIABLE failed ERROR_QUIET)
  string(REGEX MATCHALL "[0-9]+\\.[0-9]" architectures "${listing}")
  list(TRANSFORM architectures REPLACE "\\." "")
  list(REMOVE_DUPLICATES architectures)
  if(failed OR NOT architectures)
    set(architectures 90)
  endif()
endif()
set(CMAKE_CUDA_ARCHITECTURES ${architectures})
list(TRANSFORM architectures PREPEND sm_)

enable_language(CUDA)
if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 12.4)
  ep_skip(EP_CUDA "there is no CUDA back end: nvcc is ${CMAKE_CUDA_COMPILER_VERSION}, not 12.4 or later")
  return()
endif()
find_package(CUDAToolkit REQUIRED)

ep_add_library(ep_cuda CUDA "${architectures}" ${EP_BACKEND_SOURCES} ${EP_GPU_SOURCES}
               csrc/platform/cuda/kernels.cu csrc/platform/cuda/runtime.cpp
               csrc/platform/cuda/segment.cpp)
set(nvcc_flags --fmad=false -lineinfo -Xfatbin=-compress-all)
if(EP_WERROR)
  list(APPEND nvcc_flags --Werror=all-warnings)
endif()
target_compile_options(ep_cuda PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${nvcc_flags}>")
set_target_properties(ep_cuda PROPERTIES CUDA_STANDARD 20 CUDA_VISIBILITY_PRESET hidden)
target_link_libraries(ep_cuda PRIVATE CUDA::cudart_static)
list(JOIN architectures " " names)
list(APPEND EP_BUILT "cuda (${names})")

# nvcc alone does not bring cuBLASLt. The copy that comes with torch's wheels serves too.
set(major ${CUDAToolkit_VERSION_MAJOR})
set(roots "${Python_SITELIB}/nvidia/cu${major}" "${Python_SITELIB}/nvidia/cublas")
find_path(EP_CUBLASLT_INCLUDE cublasLt.h HINTS ${CUDAToolkit_INCLUDE_DIRS} ${roots}
          PATH_SUFFIXES include)
find_library(EP_CUBLASLT libcublasLt.so.${major} HINTS ${CUDAToolkit_LIBRARY_DIR} ${roots}
             PATH_SUFFIXES lib)
if(NOT EP_CUBLASLT_INCLUDE OR NOT EP_CUBLASLT)
  ep_skip(EP_CUDA "ep.Experts will not run on the GPU: cuBLASLt ${major} was not found (pip install nvidia-cublas)")
  return()
endif()
ep_add_library(ep_cuda_lt CUDA "${architectures}" ${EP_LT_SOURCES})
target_include_directories(ep_cuda_lt SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS}
                                                     ${EP_CUBLASLT_INCLUDE})
target_link_libraries(ep_cuda_lt PRIVATE CUDA::cudart_static ${EP_CUBLASLT})
list(APPEND EP_BUILT cuBLASLt)
