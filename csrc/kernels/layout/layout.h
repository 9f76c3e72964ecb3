// The entry points of the kernels that move groups about.
#pragma once

#include <cuda_runtime_api.h>

#include "core/schedule.h"
#include "kernels/common/views.h"

namespace g8 {

// Rows are plain bytes, and strides count bytes.
struct PaddingArgs {
  InputView source;
  OutputView target;
  int64_t row_bytes;
  GroupsView groups;  // of the unpadded rows
  int padded_rows;
  int alignment;
  bool pad;           // otherwise unpad
  void* padded_ends;  // receives the padded offsets, in the groups' own type
};

// Bad offsets set every byte of the target, which is NaN in each float type, and every padded offset to -1.
void repad_groups(const PaddingArgs& args, int sm_count, cudaStream_t stream);

// Copies each extent of every row of bytes from its first_row to its first_column, and zero-pads it to
// `alignment`.
void pad_columns(InputView source, OutputView target, int rows, const GroupExtent* extents, int groups,
                 int alignment, cudaStream_t stream);

struct BlockedArgs {
  OutputFactors plain;  // bytes
  int rows;
  int columns;
  uint8_t* blocked;
  int64_t blocked_bytes;
  GroupsView groups;
  bool groups_along_rows;
  bool to_blocked;  // otherwise from it
};

// Bad offsets set every byte of the result to the NaN scale.
void convert_blocked(const BlockedArgs& args, int sm_count, cudaStream_t stream);

// Copies rows of 16-bit elements into rows that are padded with zeros to whole vectors.
void align_rows(InputView source, OutputView target, int rows, int columns, cudaStream_t stream);

// Zeros `count` 32-bit words.
void clear_words(void* words, int64_t count, cudaStream_t stream);

}  // namespace g8
