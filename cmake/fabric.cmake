# The transport between nodes. The native tests use its parts too, on transports of their own.
add_library(fabric_parts OBJECT csrc/transport/channel.cpp csrc/transport/fabric.cpp
            csrc/transport/proxy_thread.cpp csrc/transport/striped_transport.cpp
            csrc/transport/tcp_transport.cpp)
target_include_directories(fabric_parts PUBLIC csrc)
target_compile_options(fabric_parts PRIVATE ${EP_WARNINGS})
target_link_libraries(fabric_parts PUBLIC Threads::Threads ${CMAKE_DL_LIBS})

add_library(ep_fabric SHARED)
target_link_libraries(ep_fabric PRIVATE fabric_parts)
install(TARGETS ep_fabric LIBRARY DESTINATION ep)
list(APPEND EP_BUILT tcp)

# RDMA needs only libfabric's headers here: the library is found at run time.
if(EP_FABRIC)
  find_path(EP_FABRIC_INCLUDE rdma/fabric.h HINTS ENV LIBFABRIC_ROOT
            PATHS /opt/amazon/efa ENV CONDA_PREFIX PATH_SUFFIXES include)
  if(NOT EP_FABRIC_INCLUDE)
    ep_skip(EP_FABRIC "there is no RDMA between nodes, only TCP: libfabric's headers were not \
found (install libfabric-dev or libfabric-devel, or set LIBFABRIC_ROOT)")
  endif()
endif()
if(EP_FABRIC AND EP_FABRIC_INCLUDE)
  target_sources(fabric_parts PRIVATE csrc/transport/libfabric.cpp
                 csrc/transport/libfabric_endpoint.cpp csrc/transport/libfabric_transport.cpp)
  target_include_directories(fabric_parts SYSTEM PUBLIC ${EP_FABRIC_INCLUDE})
  list(APPEND EP_BUILT libfabric)
else()
  target_sources(fabric_parts PRIVATE csrc/transport/no_libfabric.cpp)
endif()
