cmake_minimum_required(VERSION 3.26)
project(grouped_fp8 LANGUAGES CXX)

set(G8_CUDA AUTO CACHE STRING "Build the CUDA kernels: ON, OFF, or AUTO for wherever nvcc is found")
set(G8_ARCHITECTURES "89;90;100;120" CACHE STRING "The GPUs to build kernels for")
option(G8_TESTS "Build the ctest programs" OFF)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_INSTALL_RPATH "$ORIGIN")
set(CMAKE_BUILD_RPATH_USE_ORIGIN ON)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
# A switch that leaves out a format, a mainloop or an architecture fails the build.
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Werror=switch>")

string(REGEX REPLACE "[, ]+" ";" G8_ARCHITECTURES "${G8_ARCHITECTURES}")
if(NOT G8_ARCHITECTURES MATCHES "^(89|90|100|120)(;(89|90|100|120))*$")
  message(FATAL_ERROR "G8_ARCHITECTURES must list some of 89, 90, 100 and 120, got '${G8_ARCHITECTURES}'")
endif()

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
include(third_party/packages.cmake)

# Sources include "<layer>/<file>". Each layer has an include root that holds it alone, and a target sees
# only the roots of what it links, so an include against the layering does not compile.
function(g8_layer target layer)
  set(root "${CMAKE_BINARY_DIR}/layers/${layer}")
  file(MAKE_DIRECTORY "${root}")
  file(CREATE_LINK "${PROJECT_SOURCE_DIR}/csrc/${layer}" "${root}/${layer}" SYMBOLIC)
  target_include_directories(${target} PUBLIC "${root}")
endfunction()

# Shared, so that the Python module and the operators see the same overrides and tuning table.
add_library(
  grouped_fp8_core SHARED
  csrc/core/architectures.cpp
  csrc/core/checks.cpp
  csrc/core/errors.cpp
  csrc/core/options.cpp
  csrc/core/planner.cpp
  csrc/core/sm100/backend.cpp
  csrc/core/sm90/backend.cpp
  csrc/core/sm90/cost_model.cpp
  csrc/core/sm90/variants.cpp
  csrc/core/tuning.cpp)
g8_layer(grouped_fp8_core core)
target_compile_options(grouped_fp8_core PRIVATE -fno-semantic-interposition -fno-math-errno)  # so the planner inlines

g8_find_pybind11()
pybind11_add_module(_core NO_EXTRAS csrc/bindings/core_module.cpp csrc/bindings/core_planning.cpp)
target_link_libraries(_core PRIVATE grouped_fp8_core)
install(TARGETS grouped_fp8_core _core LIBRARY DESTINATION .)

include(CheckLanguage)
if(G8_CUDA)
  check_language(CUDA)
endif()
if(G8_CUDA AND CMAKE_CUDA_COMPILER)
  include(cmake/cuda.cmake)
  list(JOIN G8_ARCHITECTURES "," built)
  set_property(SOURCE csrc/core/architectures.cpp APPEND PROPERTY COMPILE_DEFINITIONS "G8_BUILT=${built}")
elseif(G8_CUDA STREQUAL "ON")
  message(FATAL_ERROR "G8_CUDA is ON, but no nvcc was found. Put it on PATH or set CUDACXX.")
else()
  message(WARNING "grouped-fp8: this build is portable-only (no nvcc was found, or G8_CUDA is OFF). "
                  "It has no GPU kernels.")
endif()

if(G8_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
  add_executable(time_planner bench/time_planner.cpp)
  target_link_libraries(time_planner PRIVATE grouped_fp8_core)
endif()
