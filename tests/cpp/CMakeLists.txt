foreach (name checks planner schedule)
add_executable(test_${name} test_${name}.cpp) target_link_libraries(test_${
    name} PRIVATE grouped_fp8_core) add_test(NAME ${name} COMMAND test_${name}) endforeach()

    function(g8_add_gpu_test name) add_test(NAME ${name} COMMAND ${ARGN}) set_tests_properties(${
        name} PROPERTIES LABELS gpu SKIP_RETURN_CODE 77 TIMEOUT 300) endfunction()

        if (TARGET g8_sm90) add_executable(test_kernels test_kernels.cpp late_copy.cu)
            set_target_properties(test_kernels PROPERTIES CUDA_ARCHITECTURES 90 - real) target_link_libraries(
                test_kernels PRIVATE g8_runtime) g8_add_gpu_test(kernels_gemm test_kernels gemm)
                g8_add_gpu_test(kernels_quantize test_kernels quantize)

                    add_executable(test_cutlass test_cutlass.cpp cutlass_by_hand.cu cutlass_on_hopper.cu)
                        target_link_libraries(
                            test_cutlass PRIVATE g8_runtime g8_cutlass_setup g8_cutlass CUDA::toolkit)
                            target_compile_options(test_cutlass PRIVATE
                                                   "$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr>")
                                set_target_properties(test_cutlass PROPERTIES CUDA_ARCHITECTURES 90a - real)
                                    add_test(NAME cutlass_layout COMMAND test_cutlass layout)
                                        g8_add_gpu_test(cutlass_gemm test_cutlass gemm) endif()
