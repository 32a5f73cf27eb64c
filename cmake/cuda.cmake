# The CUDA back end, and the cuBLASLt engine where its header and library are found.
set(missing_wheels ${CMAKE_BINARY_DIR}/missing-wheels.txt)  # for `pip install -r`
file(REMOVE ${missing_wheels})
if(NOT EP_CUDA)
  return()
endif()

set(nvcc ${CMAKE_CUDA_COMPILER})
if(NOT nvcc)
  set(nvcc $ENV{CUDACXX})
endif()
if(NOT nvcc)
  find_program(nvcc nvcc HINTS ENV CUDA_HOME ENV CUDA_PATH PATHS /usr/local/cuda
               PATH_SUFFIXES bin NO_CACHE)
endif()
if(NOT nvcc)
  ep_skip(EP_CUDA "there is no CUDA back end: nvcc was not found (set CUDA_HOME)")
  return()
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
list(JOIN architectures " " names)

if(NOT EP_CUDA_PROBED STREQUAL "${nvcc} ${names}")
  set(probe ${CMAKE_BINARY_DIR}/cuda_probe)
  set(host_compiler "")
  if(CMAKE_CUDA_HOST_COMPILER)
    set(host_compiler -DCMAKE_CUDA_HOST_COMPILER=${CMAKE_CUDA_HOST_COMPILER})
  endif()
  execute_process(
    COMMAND ${CMAKE_COMMAND} --fresh -S ${PROJECT_SOURCE_DIR}/cmake/probe -B ${probe}
            -G ${CMAKE_GENERATOR} -DCMAKE_MAKE_PROGRAM=${CMAKE_MAKE_PROGRAM}
            -DCMAKE_CXX_COMPILER=${CMAKE_CXX_COMPILER} -DCMAKE_CUDA_COMPILER=${nvcc}
            "-DCMAKE_CUDA_ARCHITECTURES=${CMAKE_CUDA_ARCHITECTURES}"
            "-DCMAKE_CUDA_FLAGS=${CMAKE_CUDA_FLAGS} $ENV{CUDAFLAGS}" ${host_compiler}
    RESULT_VARIABLE failed OUTPUT_QUIET ERROR_VARIABLE log)
  if(NOT failed)
    execute_process(COMMAND ${CMAKE_COMMAND} --build ${probe} --clean-first
                    RESULT_VARIABLE failed OUTPUT_VARIABLE log ERROR_VARIABLE log)
  endif()
  if(failed)
    message(NOTICE "${log}")
    ep_skip(EP_CUDA "there is no CUDA back end: ${nvcc} is older than 12.4 or cannot compile for \
${names}")
    return()
  endif()
  set(EP_CUDA_PROBED "${nvcc} ${names}" CACHE INTERNAL "")
endif()

set(CMAKE_CUDA_COMPILER ${nvcc})
enable_language(CUDA)
find_package(CUDAToolkit REQUIRED)

ep_add_library(ep_cuda CUDA "${architectures}" ${EP_BACKEND_SOURCES} ${EP_GPU_SOURCES}
               csrc/platform/cuda/kernels.cu csrc/platform/cuda/network_kernels.cu
               csrc/platform/cuda/fused_kernels.cu csrc/platform/cuda/device_buffers.cpp
               csrc/platform/cuda/runtime.cpp csrc/platform/cuda/segment.cpp)
set(nvcc_flags --fmad=false -lineinfo -Xfatbin=-compress-all)
if(EP_WERROR)
  list(APPEND nvcc_flags --Werror=all-warnings)
endif()
target_compile_options(ep_cuda PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${nvcc_flags}>")
set_target_properties(ep_cuda PROPERTIES CUDA_STANDARD 20 CUDA_VISIBILITY_PRESET hidden)
target_link_libraries(ep_cuda PRIVATE CUDA::cudart_static)
list(APPEND EP_BUILT "cuda (${names})")

# wgmma exists only in sm_90a, which no other GPU runs.
if(names MATCHES "sm_90")
  ep_add_library(ep_cuda_wgmma CUDA sm_90a csrc/gemm/wgmma/engine.cu)
  target_compile_options(ep_cuda_wgmma PRIVATE ${nvcc_flags})
  set_target_properties(ep_cuda_wgmma PROPERTIES CUDA_ARCHITECTURES 90a-real CUDA_STANDARD 20
                                                 CUDA_VISIBILITY_PRESET hidden)
  target_link_libraries(ep_cuda_wgmma PRIVATE CUDA::cudart_static)
  list(APPEND EP_BUILT wgmma)
endif()

# nvcc alone does not bring cuBLASLt. The copy that comes with torch's wheels serves too.
set(major ${CUDAToolkit_VERSION_MAJOR})
set(EP_WHEEL_FOLDERS "" CACHE STRING "More folders that NVIDIA's wheels may be installed in")
set(sites ${EP_WHEEL_FOLDERS})
if(EP_PYTHON)
  # pip's build isolation changes sys.path, but not these.
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c
            "import site; print(*site.getsitepackages(), site.getusersitepackages(), sep=';')"
    OUTPUT_VARIABLE own_sites OUTPUT_STRIP_TRAILING_WHITESPACE)
  list(PREPEND sites ${own_sites})
endif()
if(major EQUAL 12)
  set(wheel nvidia-cublas-cu12)
  set(wheel_folder nvidia/cublas)
else()
  set(wheel nvidia-cublas==${major}.1.*)
  set(wheel_folder nvidia/cu${major})
endif()
list(TRANSFORM sites APPEND /${wheel_folder} OUTPUT_VARIABLE roots)
find_path(EP_CUBLASLT_INCLUDE cublasLt.h HINTS ${CUDAToolkit_INCLUDE_DIRS} ${roots}
          PATH_SUFFIXES include)
find_library(EP_CUBLASLT libcublasLt.so.${major} HINTS ${CUDAToolkit_LIBRARY_DIR} ${roots}
             PATH_SUFFIXES lib)
if(NOT EP_CUBLASLT_INCLUDE OR NOT EP_CUBLASLT)
  file(WRITE ${missing_wheels} "${wheel}\n")
  ep_skip(EP_CUDA "there is no lt engine: cuBLASLt ${major} was not found \
(pip install '${wheel}', and build again)")
  return()
endif()
ep_add_library(ep_cuda_lt CUDA "${architectures}" ${EP_LT_SOURCES})
target_include_directories(ep_cuda_lt SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS}
                                                     ${EP_CUBLASLT_INCLUDE})
target_link_libraries(ep_cuda_lt PRIVATE CUDA::cudart_static ${EP_CUBLASLT})
# The wheel beside the installed package comes first: it is the copy that torch uses.
set_target_properties(ep_cuda_lt PROPERTIES INSTALL_RPATH "$ORIGIN/../${wheel_folder}/lib")
if(NOT EP_PORTABLE)
  cmake_path(GET EP_CUBLASLT PARENT_PATH found_in)
  set_property(TARGET ep_cuda_lt APPEND PROPERTY INSTALL_RPATH ${found_in})
endif()
list(APPEND EP_BUILT cuBLASLt)
