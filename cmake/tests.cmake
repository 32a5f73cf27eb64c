# The native tests and the transport's benchmark. They are built only when asked for by name.
if(NOT TARGET fabric_parts OR NOT EXISTS ${PROJECT_SOURCE_DIR}/tests/native)
  return()
endif()

function(ep_add_test_program name)
  list(TRANSFORM ARGN PREPEND tests/native/)
  add_executable(${name} EXCLUDE_FROM_ALL ${ARGN})
  target_compile_options(${name} PRIVATE ${EP_CXX_FLAGS} -O1)
  target_link_libraries(${name} PRIVATE fabric_parts)
  set_target_properties(${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY native)
endfunction()

ep_add_test_program(proxy_test main.cpp proxy_test.cpp unruly_network.cpp)
ep_add_test_program(transport_test main.cpp transport_test.cpp)
add_custom_target(native_tests DEPENDS proxy_test transport_test)
