# The transport between nodes. It needs only libfabric's headers: the library is found at run time.
if(NOT EP_FABRIC)
  return()
endif()

find_path(EP_FABRIC_INCLUDE rdma/fabric.h HINTS ENV LIBFABRIC_ROOT
          PATHS /opt/amazon/efa ENV CONDA_PREFIX PATH_SUFFIXES include)
if(NOT EP_FABRIC_INCLUDE)
  ep_skip(EP_FABRIC "there is no transport between nodes: libfabric's headers were not found \
(install libfabric-dev or libfabric-devel, or set LIBFABRIC_ROOT)")
  return()
endif()

# The native tests use these parts too, on transports of their own.
add_library(fabric_parts OBJECT csrc/transport/channel.cpp csrc/transport/proxy_thread.cpp
            csrc/transport/libfabric.cpp csrc/transport/libfabric_endpoint.cpp
            csrc/transport/libfabric_transport.cpp csrc/transport/fabric.cpp)
target_include_directories(fabric_parts PUBLIC csrc)
target_include_directories(fabric_parts SYSTEM PUBLIC ${EP_FABRIC_INCLUDE})
target_compile_options(fabric_parts PRIVATE ${EP_WARNINGS})
target_link_libraries(fabric_parts PUBLIC Threads::Threads ${CMAKE_DL_LIBS})

add_library(ep_fabric SHARED)
target_link_libraries(ep_fabric PRIVATE fabric_parts)
install(TARGETS ep_fabric LIBRARY DESTINATION ep)
list(APPEND EP_BUILT fabric)
