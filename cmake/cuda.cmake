# The kernels, the runtime and the torch operators.

# Machine code only: PTX for sm_90a or sm_100f has no later GPU to serve.
set(CMAKE_CUDA_ARCHITECTURES ${G8_ARCHITECTURES})
list(TRANSFORM CMAKE_CUDA_ARCHITECTURES APPEND -real)
set(CMAKE_CUDA_STANDARD 17)
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
enable_language(CUDA)
if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 12.8)
  message(FATAL_ERROR "The kernels need nvcc 12.8 or later, found ${CMAKE_CUDA_COMPILER_VERSION}. "
                      "Set CUDACXX to a newer one, or G8_CUDA=OFF for a portable-only build.")
endif()
find_package(CUDAToolkit REQUIRED)
g8_find_cutlass()
g8_find_torch()

# The uses of a macro in kernels.def, each as the text of its arguments.
function(g8_read_list macro result)
  set(file "${PROJECT_SOURCE_DIR}/csrc/core/kernels.def")
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${file}")
  file(STRINGS "${file}" lines REGEX "^${macro}\\(")
  list(TRANSFORM lines REPLACE "^${macro}\\((.*)\\)$" "\\1")
  set(${result} ${lines} PARENT_SCOPE)
endfunction()

add_library(g8_kernel_options INTERFACE)
target_link_libraries(g8_kernel_options INTERFACE grouped_fp8_core g8_cutlass CUDA::cudart_static)
target_compile_options(
  g8_kernel_options
  INTERFACE "$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr;--compress-mode=size>"
            "$<$<COMPILE_LANGUAGE:CUDA>:-Xptxas=--warn-on-spills,--warn-on-local-memory-usage>")
# A register spill, or an array that lands in local memory, fails the build with the versions of nvcc that the release
# and CI use. With another it is a warning, since a slower kernel is better than none.
if(CMAKE_CUDA_COMPILER_VERSION MATCHES "^(12\\.9|13\\.0)\\.")
  target_compile_options(g8_kernel_options INTERFACE "$<$<COMPILE_LANGUAGE:CUDA>:-Xptxas=-Werror>")
endif()

# The kernels that any of the architectures can run.
add_library(
  g8_kernels STATIC
  csrc/kernels/backward/activation.cu
  csrc/kernels/backward/extents.cu
  csrc/kernels/backward/gate_blocks.cu
  csrc/kernels/backward/prescale.cu
  csrc/kernels/backward/sums.cu
  csrc/kernels/backward/transpose.cu
  csrc/kernels/layout/align.cu
  csrc/kernels/layout/blocked.cu
  csrc/kernels/layout/clear.cu
  csrc/kernels/layout/columns.cu
  csrc/kernels/layout/padding.cu
  csrc/kernels/moe/dispatch.cu
  csrc/kernels/moe/gather.cu
  csrc/kernels/moe/route.cu
  csrc/kernels/quantize/block_columns.cu
  csrc/kernels/quantize/blocks.cu
  csrc/kernels/quantize/fold.cu
  csrc/kernels/quantize/mxfp4.cu
  csrc/kernels/quantize/rows.cu
  csrc/kernels/quantize/slabs.cu
  csrc/kernels/quantize/transposed.cu
  csrc/kernels/quantize/weight_rows.cu)
g8_layer(g8_kernels kernels)
target_link_libraries(g8_kernels PUBLIC grouped_fp8_core CUDA::cudart_static PRIVATE g8_kernel_options)

add_library(g8_runtime STATIC csrc/runtime/device.cpp csrc/runtime/few_tokens.cpp csrc/runtime/gemm.cpp
                              csrc/runtime/one_token.cpp csrc/runtime/quantize.cpp)
g8_layer(g8_runtime runtime)
target_link_libraries(g8_runtime PUBLIC g8_kernels)

function(g8_add_gemms architecture suffix)
  add_library(g8_sm${architecture} STATIC ${ARGN})
  g8_layer(g8_sm${architecture} kernels)
  # Spelled out, because CMake knows the suffix "f" only from 3.31.8 on.
  set(code ${architecture}${suffix})
  set_target_properties(g8_sm${architecture} PROPERTIES CUDA_ARCHITECTURES OFF)
  target_compile_options(g8_sm${architecture}
                         PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:--generate-code=arch=compute_${code},code=sm_${code}>")
  target_link_libraries(g8_sm${architecture} PRIVATE g8_kernel_options)
  target_link_libraries(g8_runtime PUBLIC g8_sm${architecture})
  target_compile_definitions(g8_runtime PRIVATE G8_HAS_SM${architecture})
endfunction()

if(90 IN_LIST G8_ARCHITECTURES)
  g8_read_list(G8_SM90_KERNEL kernels)
  list(TRANSFORM kernels REPLACE ",.*" "" OUTPUT_VARIABLE units)
  list(REMOVE_DUPLICATES units)
  foreach(unit IN LISTS units)
    set(instances ${kernels})
    list(FILTER instances INCLUDE REGEX "^${unit},")
    list(TRANSFORM instances REPLACE "(.+)" "G8_INSTANTIATE(\\1)")
    list(JOIN instances "\n" instances)
    configure_file(csrc/kernels/gemm/sm90/instance.cu.in "instances/sm90_${unit}.cu" @ONLY)
    list(APPEND sm90_units "${CMAKE_BINARY_DIR}/instances/sm90_${unit}.cu")
  endforeach()
  g8_add_gemms(90 a ${sm90_units} csrc/kernels/gemm/sm90/expand_mx.cu csrc/kernels/gemm/sm90/tensor_map.cpp
               csrc/kernels/gemm/sm90/wgrad_bf16.cu csrc/kernels/moe/few_tokens/few_tokens.cu
               csrc/kernels/moe/one_token/one_token.cu)
  target_compile_definitions(g8_sm90 PRIVATE CUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED)
endif()

# Blackwell's set-up kernels run anywhere, so ctest also runs them on Hopper.
add_library(g8_cutlass_setup STATIC EXCLUDE_FROM_ALL csrc/kernels/gemm/sm100/setup.cu)
g8_layer(g8_cutlass_setup kernels)
target_link_libraries(g8_cutlass_setup PRIVATE g8_kernel_options)

if(100 IN_LIST G8_ARCHITECTURES)
  g8_read_list(G8_SM100_TILE tiles)
  list(TRANSFORM tiles REPLACE ",.*" "")
  foreach(tile IN LISTS tiles)
    configure_file(csrc/kernels/gemm/sm100/instance.cu.in "instances/${tile}.cu" @ONLY)
    list(APPEND sm100_instances "${CMAKE_BINARY_DIR}/instances/${tile}.cu")
  endforeach()
  # Code for the family, which nvcc has from 12.9 on, also runs on a B300.
  if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 12.9)
    g8_add_gemms(100 a ${sm100_instances})
  else()
    g8_add_gemms(100 f ${sm100_instances})
    set_property(SOURCE csrc/core/architectures.cpp APPEND PROPERTY COMPILE_DEFINITIONS G8_SM100_FAMILY=1)
  endif()
  target_link_libraries(g8_runtime PUBLIC g8_cutlass_setup)
endif()

add_library(
  grouped_fp8_cuda MODULE
  csrc/bindings/activation_ops.cpp csrc/bindings/backward_ops.cpp csrc/bindings/decode.cpp
  csrc/bindings/gemm_ops.cpp csrc/bindings/layer_ops.cpp csrc/bindings/layout_ops.cpp
  csrc/bindings/moe_ops.cpp csrc/bindings/quantize_ops.cpp csrc/bindings/tensors.cpp
  csrc/bindings/wgrad_ops.cpp)
g8_layer(grouped_fp8_cuda bindings)
target_link_libraries(grouped_fp8_cuda PRIVATE g8_runtime g8_torch)
set_target_properties(grouped_fp8_cuda PROPERTIES CXX_VISIBILITY_PRESET hidden)
# Keeps the static CUDA runtime apart from the one that torch loads.
target_link_options(grouped_fp8_cuda PRIVATE "LINKER:--exclude-libs,ALL")
install(TARGETS grouped_fp8_cuda LIBRARY DESTINATION .)
