// cp.async, for what TMA cannot load.
#pragma once

#include <cstdint>

namespace g8::sm90 {

// Starts copying the first `bytes` of a word into shared memory, and zeros the rest of it.
__device__ __forceinline__ void copy_word_async(uint32_t shared_address, const void* source, int bytes) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(shared_address), "l"(source), "r"(bytes)
               : "memory");
}

__device__ __forceinline__ void copy_two_words_async(uint32_t shared_address, const void* source) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 8;" ::"r"(shared_address), "l"(source) : "memory");
}

// copy_word_async(), for a row whose next words will be wanted soon. L2 fetches the whole line.
__device__ __forceinline__ void copy_word_of_line_async(uint32_t shared_address, const void* source,
                                                        int bytes) {
  asm volatile("cp.async.ca.shared.global.L2::128B [%0], [%1], 4, %2;" ::"r"(shared_address), "l"(source),
               "r"(bytes)
               : "memory");
}

// Starts copying vector `index` of an array of 16-byte vectors into shared memory, or zeros if it does not
// exist.
__device__ __forceinline__ void copy_vector_async(uint32_t shared_address, const void* vectors,
                                                  uint32_t index, bool exists) {
  asm volatile(
      "{ .reg .pred p; .reg .b64 source; setp.eq.s32 p, %3, 0; mad.wide.u32 source, %2, 16, %1;"
      "  cp.async.cg.shared.global.L2::256B [%0], [source], 16, p; }" ::"r"(shared_address),
      "l"(vectors), "r"(index), "r"(int{exists})
      : "memory");
}

__device__ __forceinline__ void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

}  // namespace g8::sm90
