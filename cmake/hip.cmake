# The HIP back end and the hipBLASLt engine. The kernels go through a command of our own rather
# than CMake's HIP language, which needs a whole ROCm install where headers and a clang are enough.
if(NOT EP_HIP)
  return()
endif()

set(EP_HIP_ARCHITECTURES "" CACHE STRING "Default: those of gfx90a;gfx942;gfx950 that ROCm knows")
set(EP_HIP_FLAGS "" CACHE STRING "More flags for the HIP compiler")
option(EP_HIP_COMPILE_ONLY "Check that the HIP code compiles, without ROCm's libraries" OFF)

set(roots ${EP_ROCM} ENV ROCM_PATH /opt/rocm)
find_path(EP_HIP_INCLUDE hip/hip_runtime_api.h HINTS ${roots} PATH_SUFFIXES include)
find_program(EP_HIP_COMPILER NAMES amdclang++ hipcc HINTS ${roots} PATH_SUFFIXES bin llvm/bin)
find_library(EP_HIP_RUNTIME amdhip64 HINTS ${roots} PATH_SUFFIXES lib)
if(NOT EP_HIP_INCLUDE OR NOT EP_HIP_COMPILER OR NOT (EP_HIP_RUNTIME OR EP_HIP_COMPILE_ONLY))
  ep_skip(EP_HIP "there is no HIP back end: ROCm was not found (set ROCM_PATH)")
  return()
endif()

set(architectures ${EP_HIP_ARCHITECTURES})
if(NOT architectures)
  foreach(architecture gfx90a gfx942 gfx950)
    execute_process(
      COMMAND ${EP_HIP_COMPILER} -x hip -std=c++20 --offload-arch=${architecture} ${EP_HIP_FLAGS}
              -c ${PROJECT_SOURCE_DIR}/cmake/probe/probe.hip -o ${CMAKE_BINARY_DIR}/hip_probe.o
      RESULT_VARIABLE failed OUTPUT_VARIABLE log ERROR_VARIABLE log)
    if(failed)
      message(NOTICE "ep: cannot compile for ${architecture}:\n${log}")
    else()
      list(APPEND architectures ${architecture})
    endif()
  endforeach()
  if(NOT architectures)
    ep_skip(EP_HIP "there is no HIP back end: ${EP_HIP_COMPILER} is broken or older than ROCm 6")
    return()
  endif()
endif()

list(TRANSFORM architectures PREPEND --offload-arch= OUTPUT_VARIABLE targets)
list(JOIN architectures " " names)
set(kernels "")
foreach(part kernels network_kernels)
  set(object ${CMAKE_CURRENT_BINARY_DIR}/hip_${part}.o)
  add_custom_command(
    OUTPUT ${object}
    COMMAND ${EP_HIP_COMPILER} -x hip -std=c++20 -O3 -fPIC -fvisibility=hidden ${EP_CXX_FLAGS}
            ${targets} ${EP_HIP_FLAGS} -DEP_PLATFORM_HIP -I${PROJECT_SOURCE_DIR}/csrc
            -MD -MF ${object}.d -c ${PROJECT_SOURCE_DIR}/csrc/platform/hip/${part}.hip -o ${object}
    DEPFILE ${object}.d
    COMMENT "Building ${part}.hip for ${names}"
    VERBATIM)
  list(APPEND kernels ${object})
endforeach()

function(ep_add_hip_library name)
  ep_add_library(${name} HIP "${architectures}" ${ARGN})
  target_compile_definitions(${name} PRIVATE __HIP_PLATFORM_AMD__)
  target_include_directories(${name} SYSTEM PRIVATE ${EP_HIP_INCLUDE})
  if(NOT EP_HIP_COMPILE_ONLY)
    target_link_libraries(${name} PRIVATE ${EP_HIP_RUNTIME})
  endif()
endfunction()

ep_add_hip_library(ep_hip ${EP_BACKEND_SOURCES} ${EP_GPU_SOURCES} ${kernels}
                   csrc/platform/hip/runtime.cpp csrc/platform/hip/segment.cpp)
list(APPEND EP_BUILT "hip (${names})")

find_library(EP_HIPBLASLT hipblaslt HINTS ${roots} PATH_SUFFIXES lib)
if(NOT EXISTS ${EP_HIP_INCLUDE}/hipblaslt/hipblaslt.h OR NOT (EP_HIPBLASLT OR EP_HIP_COMPILE_ONLY))
  ep_skip(EP_HIP "there is no lt engine: hipBLASLt was not found")
  return()
endif()
ep_add_hip_library(ep_hip_lt ${EP_LT_SOURCES})
if(NOT EP_HIP_COMPILE_ONLY)
  target_link_libraries(ep_hip_lt PRIVATE ${EP_HIPBLASLT})
endif()
list(APPEND EP_BUILT hipBLASLt)
