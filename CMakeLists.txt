# Early 3.25 releases cannot ask nvcc for C++20.
cmake_minimum_required(VERSION 3.26)
project(ep LANGUAGES CXX)

set(EP_CUDA AUTO CACHE STRING "Build the CUDA back end: ON, OFF or AUTO")
set(EP_HIP AUTO CACHE STRING "Build the HIP back end: ON, OFF or AUTO")
option(EP_PYTHON "Build the Python extension" ON)
option(EP_WERROR "Treat warnings as errors" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

set(EP_WARNINGS -Wall -Wextra)
if(EP_WERROR)
  list(APPEND EP_WARNINGS -Werror)
endif()

find_package(Threads REQUIRED)
if(EP_PYTHON)
  find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
  include(cmake/extension.cmake)
endif()

include(cmake/library.cmake)
include(cmake/host.cmake)
include(cmake/cuda.cmake)
include(cmake/hip.cmake)

list(JOIN EP_BUILT ", " built)
message(NOTICE "ep: back ends: ${built}")
get_property(skipped GLOBAL PROPERTY EP_SKIPPED)
file(WRITE ${CMAKE_BINARY_DIR}/backends.txt "${skipped}ep: back ends: ${built}\n")
