# What the back ends have in common. Each is a shared library of its own, free of Python.
set(EP_BACKEND_SOURCES csrc/runtime/backend.cpp csrc/runtime/network_side.cpp
                       csrc/runtime/platform_endpoint.cpp csrc/runtime/pool.cpp)
set(EP_GPU_SOURCES csrc/platform/gpu/code_object.cpp csrc/platform/gpu/queue.cpp
                   csrc/platform/gpu/runtime.cpp)
set(EP_LT_SOURCES csrc/gemm/lt_engine.cpp csrc/platform/gpu/runtime.cpp)

# Fused multiply-adds would make the bits depend on the compiler.
set(EP_CXX_FLAGS ${EP_WARNINGS} -ffp-contract=off)

function(ep_add_library name platform architectures)
  add_library(${name} SHARED ${ARGN})
  list(JOIN architectures " " architectures)
  target_include_directories(${name} PRIVATE csrc)
  target_compile_definitions(${name} PRIVATE EP_PLATFORM_${platform}
                                             EP_ARCHITECTURES="${architectures}")
  target_compile_options(${name} PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:${EP_CXX_FLAGS}>")
  target_link_libraries(${name} PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
  if(NOT EP_PORTABLE)
    set_target_properties(${name} PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
  endif()
  install(TARGETS ${name} LIBRARY DESTINATION ep)
endfunction()

# A missing piece stops the build only if the back end was asked for by name.
function(ep_skip option reason)
  string(TOUPPER "${${option}}" wish)
  if(wish STREQUAL "AUTO")
    message(NOTICE "ep: ${reason}")
    set_property(GLOBAL APPEND_STRING PROPERTY EP_SKIPPED "ep: ${reason}\n")
  else()
    message(FATAL_ERROR "${option} is ${${option}}, but ${reason}")
  endif()
endfunction()
