# The native tests and the transport's benchmark. They are built only when asked for by name.
add_custom_target(native_tests)
if(NOT TARGET fabric_parts OR NOT EXISTS ${PROJECT_SOURCE_DIR}/tests/native)
  file(REMOVE_RECURSE ${CMAKE_BINARY_DIR}/native)  # those of an earlier build
  return()
endif()

add_library(test_support STATIC EXCLUDE_FROM_ALL tests/native/main.cpp tests/native/cluster.cpp
            tests/native/unruly_network.cpp)
target_compile_definitions(test_support PUBLIC EP_PLATFORM_HOST)
target_compile_options(test_support PUBLIC ${EP_CXX_FLAGS} -O1)
target_link_libraries(test_support PUBLIC fabric_parts ep_host)

set(programs proxy_test transport_test exchange_test damage_test transport_bench)
foreach(name ${programs})
  add_executable(${name} EXCLUDE_FROM_ALL tests/native/${name}.cpp)
  target_link_libraries(${name} PRIVATE test_support fabric_parts)
  set_target_properties(${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY native)
endforeach()
add_dependencies(native_tests ${programs})
