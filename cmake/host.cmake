# The CPU back end, with its row sums built once for each vector width.
ep_add_library(ep_host HOST "" ${EP_BACKEND_SOURCES} csrc/platform/host/kernels.cpp
               csrc/platform/host/network_kernels.cpp csrc/platform/host/fused_kernels.cpp
               csrc/platform/host/queue.cpp csrc/platform/host/runtime.cpp
               csrc/platform/host/segment.cpp)

function(ep_add_row_sums bytes)
  add_library(row_sums_${bytes} OBJECT csrc/platform/host/row_sums.cpp)
  target_include_directories(row_sums_${bytes} PRIVATE csrc)
  target_compile_definitions(row_sums_${bytes} PRIVATE EP_VECTOR_BYTES=${bytes})
  target_compile_options(row_sums_${bytes} PRIVATE ${EP_CXX_FLAGS} ${ARGN})
  target_link_libraries(ep_host PRIVATE row_sums_${bytes})
endfunction()

ep_add_row_sums(16)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  ep_add_row_sums(32 -mavx2)
  ep_add_row_sums(64 -mavx512f)
endif()
list(APPEND EP_BUILT host)
