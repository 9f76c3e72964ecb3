# The kernels, the runtime and the torch operators.

# CMake's own architecture flags would also embed PTX, which sm_90a code has no later GPU to serve.
set(CMAKE_CUDA_ARCHITECTURES 90a-real)
set(CMAKE_CUDA_STANDARD 17)
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
enable_language(CUDA)
if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 13.0)
  message(FATAL_ERROR "The kernels need nvcc 13.0 or later, found ${CMAKE_CUDA_COMPILER_VERSION}. "
                      "Set CUDACXX to a newer one, or G8_CUDA=OFF for a portable-only build.")
endif()
find_package(CUDAToolkit REQUIRED)
g8_find_cutlass()
g8_find_torch()

function(g8_read_names file macro result)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${file}")
  file(READ "${file}" text)
  string(REGEX MATCHALL "\n${macro}\\([A-Za-z0-9_]+" names "${text}")
  list(TRANSFORM names REPLACE "\n${macro}\\(" "")
  set(${result} ${names} PARENT_SCOPE)
endfunction()

g8_read_names("${PROJECT_SOURCE_DIR}/csrc/core/tiles.def" G8_TILE tiles)
g8_read_names("${PROJECT_SOURCE_DIR}/csrc/core/scalings.def" G8_SCALING scalings)
foreach(tile IN LISTS tiles)
  foreach(scaling IN LISTS scalings)
    configure_file(csrc/kernels/sm90/instance.cu.in "instances/${tile}_${scaling}.cu" @ONLY)
    list(APPEND instances "${CMAKE_BINARY_DIR}/instances/${tile}_${scaling}.cu")
  endforeach()
endforeach()

add_library(
  g8_kernels STATIC
  ${instances}
  csrc/kernels/backward/spans.cu
  csrc/kernels/backward/sums.cu
  csrc/kernels/layout/blocked.cu
  csrc/kernels/layout/columns.cu
  csrc/kernels/layout/padding.cu
  csrc/kernels/moe/picked_rows.cu
  csrc/kernels/moe/route.cu
  csrc/kernels/quantize/blocks.cu
  csrc/kernels/quantize/fold.cu
  csrc/kernels/quantize/rows.cu
  csrc/kernels/quantize/slabs.cu
  csrc/kernels/quantize/transposed.cu
  csrc/kernels/quantize/weight_rows.cu
  csrc/kernels/sm90/bf16_products.cu
  csrc/kernels/sm90/expand_mx.cu
  csrc/kernels/sm90/tensor_map.cpp)
g8_layer(g8_kernels kernels)
target_link_libraries(g8_kernels PUBLIC grouped_fp8_core CUDA::cudart_static PRIVATE g8_cutlass)
target_compile_definitions(g8_kernels PRIVATE CUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED)
# A register spill, or an array that lands in local memory, fails the build.
target_compile_options(
  g8_kernels PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr;--compress-mode=size>"
                     "$<$<COMPILE_LANGUAGE:CUDA>:-Xptxas=--warn-on-spills,--warn-on-local-memory-usage,-Werror>")

add_library(g8_runtime STATIC csrc/runtime/device.cpp csrc/runtime/gemm.cpp csrc/runtime/quantize.cpp)
g8_layer(g8_runtime runtime)
target_link_libraries(g8_runtime PUBLIC g8_kernels)

add_library(grouped_fp8_cuda MODULE csrc/bindings/backward_ops.cpp csrc/bindings/gemm_ops.cpp
                                    csrc/bindings/layout_ops.cpp csrc/bindings/moe_ops.cpp
                                    csrc/bindings/quantize_ops.cpp csrc/bindings/tensors.cpp)
g8_layer(grouped_fp8_cuda bindings)
target_link_libraries(grouped_fp8_cuda PRIVATE g8_runtime g8_torch)
set_target_properties(grouped_fp8_cuda PROPERTIES CXX_VISIBILITY_PRESET hidden)
# Keeps the static CUDA runtime apart from the one that torch loads.
target_link_options(grouped_fp8_cuda PRIVATE "LINKER:--exclude-libs,ALL")
install(TARGETS grouped_fp8_cuda LIBRARY DESTINATION .)
