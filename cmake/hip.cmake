# The HIP back end and the hipBLASLt engine. The kernels go through a command of our own rather
# than CMake's HIP language, which needs a whole ROCm install where headers and a clang are enough.
if(NOT EP_HIP)
  return()
endif()

set(EP_HIP_ARCHITECTURES "" CACHE STRING "Default: those of gfx90a;gfx942;gfx950 that ROCm knows")
set(EP_HIP_FLAGS "" CACHE STRING "More flags for the HIP compiler")

include(cmake/rocm.cmake)
ep_find_rocm()
if(rocm_problem)
  ep_skip(EP_HIP "there is no HIP back end: ${rocm_problem}")
  return()
endif()
set(EP_HIP_INCLUDE ${rocm_root}/include)
set(EP_HIP_COMPILER ${rocm_compiler})
list(PREPEND EP_HIP_FLAGS ${rocm_flags})

set(architectures ${EP_HIP_ARCHITECTURES})
if(architectures MATCHES "gfx1[0-9][0-9][0-9]")
  message(FATAL_ERROR "EP_HIP_ARCHITECTURES has ${CMAKE_MATCH_0}; ep needs 64-lane wavefronts")
endif()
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
foreach(part kernels network_kernels fused_kernels)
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

# They link to none of ROCm's libraries. ep/_base/rocm.py binds them to torch's, if the versions agree.
file(WRITE ${CMAKE_BINARY_DIR}/hip_version.txt "${rocm_version}\n")
install(FILES ${CMAKE_BINARY_DIR}/hip_version.txt DESTINATION ep)

function(ep_add_hip_library name)
  ep_add_library(${name} HIP "${architectures}" ${ARGN})
  target_compile_definitions(${name} PRIVATE __HIP_PLATFORM_AMD__)
  target_include_directories(${name} SYSTEM PRIVATE ${EP_HIP_INCLUDE})
endfunction()

ep_add_hip_library(ep_hip ${EP_BACKEND_SOURCES} ${EP_GPU_SOURCES} ${kernels}
                   csrc/platform/hip/device_buffers.cpp csrc/platform/hip/runtime.cpp
                   csrc/platform/hip/segment.cpp)
list(APPEND EP_BUILT "hip (${names})")

if(NOT EXISTS ${EP_HIP_INCLUDE}/hipblaslt/hipblaslt.h)
  ep_skip(EP_HIP "there is no lt engine: ${rocm_root} lacks hipBLASLt's headers")
  return()
endif()
ep_add_hip_library(ep_hip_lt ${EP_LT_SOURCES})
list(APPEND EP_BUILT hipBLASLt)
