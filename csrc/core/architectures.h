// Which kernels serve which GPU.
#pragma once

#include <vector>

#include "core/problem.h"

namespace g8 {

enum class Architecture { kPortable, kSm90, kSm100 };

struct Support {
  bool has_kernels;   // the quantizers, padding and routing
  Architecture gemm;  // whose GEMM kernels run
  bool is_missing;    // the GPU should have GEMM kernels, but this build left them out

  bool multiplies(Scaling scaling, bool has_row_weights = false) const {
    const bool suits_sm100 = !has_row_weights && (is_row_scaled(scaling) || scaling == Scaling::kMx);
    return gemm == Architecture::kSm90 || (gemm == Architecture::kSm100 && suits_sm100);
  }
};

// As 10 times the major compute capability plus the minor.
std::vector<int> built_architectures();

// These heed GROUPED_FP8_PORTABLE and GROUPED_FP8_SM100 as they were when the library was loaded.
bool is_portable_everywhere();
Support support_for(int capability);

}  // namespace g8
