# The kernels, the runtime and the torch operators.

# Machine code only: PTX for sm_90a or sm_100a has no later GPU to serve.
set(CMAKE_CUDA_ARCHITECTURES ${G8_ARCHITECTURES})
list(TRANSFORM CMAKE_CUDA_ARCHITECTURES APPEND -real)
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

add_library(g8_kernel_options INTERFACE)
target_link_libraries(g8_kernel_options INTERFACE grouped_fp8_core g8_cutlass CUDA::cudart_static)
# A register spill, or an array that lands in local memory, fails the build.
target_compile_options(
  g8_kernel_options
  INTERFACE "$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr;--compress-mode=size>"
            "$<$<COMPILE_LANGUAGE:CUDA>:-Xptxas=--warn-on-spills,--warn-on-local-memory-usage,-Werror>")

# The kernels that any of the architectures can run.
add_library(
  g8_kernels STATIC
  csrc/kernels/backward/spans.cu
  csrc/kernels/backward/sums.cu
  csrc/kernels/layout/blocked.cu
  csrc/kernels/layout/clear.cu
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
  csrc/kernels/sm100/setup.cu
  csrc/kernels/sm90/expand_mx.cu)
g8_layer(g8_kernels kernels)
target_link_libraries(g8_kernels PUBLIC grouped_fp8_core CUDA::cudart_static PRIVATE g8_kernel_options)

add_library(g8_runtime STATIC csrc/runtime/device.cpp csrc/runtime/gemm.cpp csrc/runtime/quantize.cpp)
g8_layer(g8_runtime runtime)
target_link_libraries(g8_runtime PUBLIC g8_kernels)

function(g8_add_gemms architecture)
  add_library(g8_sm${architecture} STATIC ${ARGN})
  g8_layer(g8_sm${architecture} kernels)
  set_target_properties(g8_sm${architecture} PROPERTIES CUDA_ARCHITECTURES ${architecture}a-real)
  target_link_libraries(g8_sm${architecture} PRIVATE g8_kernel_options)
  target_link_libraries(g8_runtime PUBLIC g8_sm${architecture})
  target_compile_definitions(g8_runtime PRIVATE G8_HAS_SM${architecture})
endfunction()

if(90 IN_LIST G8_ARCHITECTURES)
  g8_read_names("${PROJECT_SOURCE_DIR}/csrc/core/tiles.def" G8_SM90_TILE tiles)
  g8_read_names("${PROJECT_SOURCE_DIR}/csrc/core/scalings.def" G8_SCALING scalings)
  foreach(tile IN LISTS tiles)
    foreach(scaling IN LISTS scalings)
      configure_file(csrc/kernels/sm90/instance.cu.in "instances/${tile}_${scaling}.cu" @ONLY)
      list(APPEND sm90_instances "${CMAKE_BINARY_DIR}/instances/${tile}_${scaling}.cu")
    endforeach()
  endforeach()
  g8_add_gemms(90 ${sm90_instances} csrc/kernels/sm90/bf16_products.cu csrc/kernels/sm90/tensor_map.cpp)
  target_compile_definitions(g8_sm90 PRIVATE CUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED)
endif()

if(100 IN_LIST G8_ARCHITECTURES)
  g8_read_names("${PROJECT_SOURCE_DIR}/csrc/core/tiles.def" G8_SM100_TILE tiles)
  foreach(tile IN LISTS tiles)
    configure_file(csrc/kernels/sm100/instance.cu.in "instances/${tile}.cu" @ONLY)
    list(APPEND sm100_instances "${CMAKE_BINARY_DIR}/instances/${tile}.cu")
  endforeach()
  g8_add_gemms(100 ${sm100_instances})
endif()

add_library(
  grouped_fp8_cuda MODULE
  csrc/bindings/backward_ops.cpp csrc/bindings/gemm_ops.cpp csrc/bindings/layout_ops.cpp
  csrc/bindings/moe_ops.cpp csrc/bindings/quantize_ops.cpp csrc/bindings/tensors.cpp)
g8_layer(grouped_fp8_cuda bindings)
target_link_libraries(grouped_fp8_cuda PRIVATE g8_runtime g8_torch)
set_target_properties(grouped_fp8_cuda PROPERTIES CXX_VISIBILITY_PRESET hidden)
# Keeps the static CUDA runtime apart from the one that torch loads.
target_link_options(grouped_fp8_cuda PRIVATE "LINKER:--exclude-libs,ALL")
install(TARGETS grouped_fp8_cuda LIBRARY DESTINATION .)
