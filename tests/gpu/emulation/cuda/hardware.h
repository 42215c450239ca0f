// csrc/cuda/hardware.h for the CPU, after the PTX manual's fragment layouts of mma.
#pragma once

#include <cuda_runtime.h>

#include "cuda/problem.h"

namespace fastrbm::cuda {

constexpr const char* kDeviceType = "cpu";

inline Fragment* shared_memory() { return reinterpret_cast<Fragment*>(emulation::shared_memory()); }

UNWATCHED inline void report(int* word, int value) { *word = value; }

inline void pin(float&) {}

inline float power_of_two(float exponent) { return exponent < -126 ? 0 : std::exp2(exponent); }

inline uint64_t wide_product(uint32_t x, uint32_t y) { return uint64_t(x) * y; }

inline Fragment stream_in(const Fragment* from) { return *from; }

inline void start_copy(Fragment* to, const Fragment* from) { *to = *from; }

inline void finish_copies() {}

inline uint32_t round_pair(float low, float high) {
  const auto round = [](float value) -> uint32_t {
    uint32_t bits;
    std::memcpy(&bits, &value, 4);
    return value != value ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
  };
  return round(low) | round(high) << 16;
}

// With g = lane / 4 and q = lane % 4, and the lower index in the low half of a register:
//   left[r]   is row g + 8 (r % 2), columns 2q + 8 (r / 2) and the next
//   right[r]  is column g, rows 2q + 8r and the next
//   sums[r]   is row g + 8 (r / 2), column 2q + r % 2
UNWATCHED inline void mma(float (&sums)[4], const Fragment& left, uint32_t right0,
                          uint32_t right1) {
  const uint32_t* a = left.pairs;
  const emulation::Offer* offers = emulation::exchange({{a[0], a[1], a[2], a[3], right0, right1}});
  const int g = threadIdx.x % 32 / 4, q = threadIdx.x % 4;
  for (int r = 0; r < 4; ++r) {
    double total = sums[r];
    for (int k = 0; k < 8; ++k) {
      const uint32_t x = offers[4 * g + k % 4].words[r / 2 + k / 4 * 2];
      const uint32_t y = offers[4 * (2 * q + r % 2) + k % 4].words[4 + k / 4];
      total += double(__uint_as_float(x << 16)) * __uint_as_float(y << 16) +
               double(__uint_as_float(x & 0xFFFF0000u)) * __uint_as_float(y & 0xFFFF0000u);
    }
    sums[r] = float(total);
  }
}

// Here a register has four inputs: 4q + 16 (r / 2) and on for left[r], and 4q + 16r for right[r].
UNWATCHED inline void mma(int (&sums)[4], const Fragment& left, uint32_t right0, uint32_t right1) {
  const uint32_t* a = left.pairs;
  const emulation::Offer* offers = emulation::exchange({{a[0], a[1], a[2], a[3], right0, right1}});
  const int g = threadIdx.x % 32 / 4, q = threadIdx.x % 4;
  for (int r = 0; r < 4; ++r) {
    for (int k = 0; k < 8; ++k) {
      const uint32_t x = offers[4 * g + k % 4].words[r / 2 + k / 4 * 2];
      const uint32_t y = offers[4 * (2 * q + r % 2) + k % 4].words[4 + k / 4];
      for (int shift = 0; shift < 32; shift += 8)
        sums[r] += int8_t(x >> shift) * int8_t(y >> shift);
    }
  }
}

inline void sync_cluster() { emulation::sync_cluster(); }

template <class T>
T* in_block(T* own, int rank) {
  const char* place = reinterpret_cast<const char*>(own);
  return reinterpret_cast<T*>(emulation::shared_memory(rank) +
                              (place - emulation::shared_memory()));
}

inline void open_mailbox(uint64_t* mailbox) { emulation::open_mailbox(mailbox); }

inline void expect_mail(uint64_t* mailbox, int bytes) { emulation::count_mail(mailbox, 1, -bytes); }

inline void post(Fragment* own, const Fragment& x, uint64_t* mailbox, int rank) {
  *in_block(own, rank) = x;
  emulation::count_mail(in_block(mailbox, rank), 0, sizeof x);
}

inline void await_mail(uint64_t* mailbox, uint32_t phase) { emulation::await_mail(mailbox, phase); }

}  // namespace fastrbm::cuda
