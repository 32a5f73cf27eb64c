# The native tests and the transport's benchmark. They are built only when asked for by name.
add_custom_target(native_tests)

# The HIP back end, with tests/wavefront in place of HIP. docs/maintainers/amd.md describes it.
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64" AND EXISTS ${PROJECT_SOURCE_DIR}/tests/wavefront)
  add_library(emulated_hip OBJECT EXCLUDE_FROM_ALL ${EP_BACKEND_SOURCES}
              csrc/platform/gpu/queue.cpp csrc/platform/hip/device_buffers.cpp
              csrc/platform/hip/runtime.cpp csrc/platform/hip/segment.cpp
              tests/wavefront/fiber.cpp tests/wavefront/grid.cpp
              tests/wavefront/launches.cpp tests/wavefront/memory.cpp)
  target_include_directories(emulated_hip PUBLIC csrc tests/wavefront)
  target_compile_definitions(emulated_hip PUBLIC EP_PLATFORM_HIP
                                          PRIVATE EP_ARCHITECTURES="the emulation")
  # Fibers cannot keep a shadow stack, and only clang knows the GPU's address spaces.
  target_compile_options(emulated_hip PUBLIC ${EP_CXX_FLAGS} -O1 -fno-strict-aliasing
                                             -fcf-protection=none -Wno-attributes)
  target_link_libraries(emulated_hip PUBLIC Threads::Threads)

  foreach(architecture gfx942 gfx950)
    set(name emulated_${architecture})
    add_library(${name} MODULE EXCLUDE_FROM_ALL tests/wavefront/kernels.cpp
                tests/wavefront/fused_kernels.cpp tests/wavefront/casts.cpp
                csrc/platform/gpu/runtime.cpp)
    target_compile_definitions(${name} PRIVATE __${architecture}__
                                               EP_ARCHITECTURES="${architecture}")
    target_link_libraries(${name} PRIVATE emulated_hip)
    set_target_properties(${name} PROPERTIES LIBRARY_OUTPUT_DIRECTORY wavefront)
    add_dependencies(native_tests ${name})
  endforeach()
  target_sources(emulated_gfx942 PRIVATE tests/wavefront/network_kernels.cpp
                                         tests/wavefront/wrong_kernels.cpp)
endif()

if(NOT EXISTS ${PROJECT_SOURCE_DIR}/tests/native)
  return()
endif()

add_library(test_support STATIC EXCLUDE_FROM_ALL tests/native/main.cpp tests/native/cluster.cpp
            tests/native/unruly_network.cpp)
target_compile_definitions(test_support PUBLIC EP_PLATFORM_HOST)
target_compile_options(test_support PUBLIC ${EP_CXX_FLAGS} -O1)
target_link_libraries(test_support PUBLIC fabric_parts ep_host)

set(programs proxy_test striping_test tcp_test transport_test exchange_test damage_test)
if(libfabric IN_LIST EP_BUILT)
  list(APPEND programs transport_bench)
else()
  file(REMOVE ${CMAKE_BINARY_DIR}/native/transport_bench)  # that of an earlier build
endif()
foreach(name ${programs})
  add_executable(${name} EXCLUDE_FROM_ALL tests/native/${name}.cpp)
  target_link_libraries(${name} PRIVATE test_support fabric_parts)
  set_target_properties(${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY native)
endforeach()
add_dependencies(native_tests ${programs})
