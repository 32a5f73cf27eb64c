# The stress test, with its own copy of the host back end, once for each sanitizer.
cmake_minimum_required(VERSION 3.26)
project(ep_stress LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
find_package(Threads REQUIRED)
cmake_path(SET csrc NORMALIZE ${PROJECT_SOURCE_DIR}/../../../csrc)

set(product runtime/network_side.cpp runtime/platform_endpoint.cpp transport/channel.cpp
            transport/proxy_thread.cpp platform/host/queue.cpp platform/host/runtime.cpp
            platform/host/segment.cpp)
list(TRANSFORM product PREPEND ${csrc}/)

function(add_row_sums name bytes)
  add_library(${name}_sums_${bytes} OBJECT ${csrc}/platform/host/row_sums.cpp)
  target_compile_definitions(${name}_sums_${bytes} PRIVATE EP_VECTOR_BYTES=${bytes})
  target_compile_options(${name}_sums_${bytes} PRIVATE ${ARGN})
  target_link_libraries(${name}_sums_${bytes} PRIVATE ${name}_flags)
  target_link_libraries(${name} PRIVATE ${name}_sums_${bytes})
endfunction()

function(add_stress_test name)
  add_library(${name}_flags INTERFACE)
  target_include_directories(${name}_flags INTERFACE ${csrc} ..)
  target_compile_definitions(${name}_flags INTERFACE EP_PLATFORM_HOST)
  # With -Werror, GCC also refuses fences, which ThreadSanitizer would not understand.
  target_compile_options(${name}_flags INTERFACE -O1 -g1 -Wall -Wextra -Werror -ffp-contract=off
                                                 ${ARGN})
  target_link_options(${name}_flags INTERFACE ${ARGN})
  add_executable(${name} kernels.cpp stress_test.cpp script.cpp player.cpp calls.cpp
                 ../main.cpp ../unruly_network.cpp ${product})
  target_link_libraries(${name} PRIVATE ${name}_flags Threads::Threads)
  add_row_sums(${name} 16)
  if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
    add_row_sums(${name} 32 -mavx2)
    add_row_sums(${name} 64 -mavx512f)
  endif()
endfunction()

add_stress_test(races -fsanitize=thread)
add_stress_test(bounds -fsanitize=address,undefined -fno-sanitize-recover=all)
