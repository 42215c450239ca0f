// The instructions that C++ has no words for. The CPU emulation in the tests replaces this file.
#pragma once

#include <cuda_runtime.h>

#include "cuda/problem.h"

namespace fastrbm::cuda {

constexpr const char* kDeviceType = "cuda";

__device__ __forceinline__ Fragment* shared_memory() {
  extern __shared__ Fragment fragments[];
  return fragments;
}

__device__ __forceinline__ uint32_t shared_address(const void* own) {
  return uint32_t(__cvta_generic_to_shared(own));
}

// Raises a flag, in pinned host memory or in shared memory. Many threads may write to one word, and
// any of them will do.
__device__ __forceinline__ void report(int* word, int value) {
  *static_cast<volatile int*>(word) = value;
}

// Makes the compiler compute a value by this point, instead of where it is used.
__device__ __forceinline__ void pin(float& value) { asm volatile("" : "+f"(value)); }

// Good to 2 ulp. What would be subnormal is 0. It is volatile, or each draw would get a branch.
__device__ __forceinline__ float power_of_two(float exponent) {
  float power;
  asm volatile("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(exponent));
  return power;
}

__device__ __forceinline__ uint64_t wide_product(uint32_t x, uint32_t y) {
  uint64_t product;
  asm("mul.wide.u32 %0, %1, %2;" : "=l"(product) : "r"(x), "r"(y));
  return product;
}

// Reads global memory past L1, which is left to the units' parameters.
__device__ __forceinline__ Fragment stream_in(const Fragment* from) {
  Fragment x;
  asm("ld.global.nc.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
      : "=r"(x.pairs[0]), "=r"(x.pairs[1]), "=r"(x.pairs[2]), "=r"(x.pairs[3])
      : "l"(from));
  return x;
}

// Starts a copy from global memory to shared memory.
__device__ __forceinline__ void start_copy(Fragment* to, const Fragment* from) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(to)), "l"(from)
               : "memory");
}

__device__ __forceinline__ void finish_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Rounds two values to bfloat16, the first into the low half.
__device__ __forceinline__ uint32_t round_pair(float low, float high) {
  uint32_t pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

// sums (16 x 8) += left (16 x 16) times right (16 x 8), by the whole warp.
__device__ __forceinline__ void mma(float (&sums)[4], const Fragment& left, uint32_t right0,
                                    uint32_t right1) {
  asm volatile(
      "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(left.pairs[0]), "r"(left.pairs[1]), "r"(left.pairs[2]), "r"(left.pairs[3]), "r"(right0),
        "r"(right1));
}

// The same with int8 factors and a depth of 32.
__device__ __forceinline__ void mma(int (&sums)[4], const Fragment& left, uint32_t right0,
                                    uint32_t right1) {
  asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])
      : "r"(left.pairs[0]), "r"(left.pairs[1]), "r"(left.pairs[2]), "r"(left.pairs[3]), "r"(right0),
        "r"(right1));
}

// The rest is called only in a launch with clusters, which the host allows from sm_90 on.
#if __CUDA_ARCH__ >= 900
#define FASTRBM_IN_CLUSTER(...) asm volatile(__VA_ARGS__)
#else
#define FASTRBM_IN_CLUSTER(...)
#endif

__device__ __forceinline__ void sync_cluster() {
  FASTRBM_IN_CLUSTER("barrier.cluster.arrive.release; barrier.cluster.wait.acquire;" :: : "memory");
}

// The same place in the shared memory of the cluster's block `rank`.
template <class T>
__device__ __forceinline__ T* in_block(T* own, int rank) {
  FASTRBM_IN_CLUSTER("mapa.u64 %0, %0, %1;" : "+l"(own) : "r"(rank));
  return own;
}

// A mailbox is an mbarrier. Each of its phases ends once the bytes that it expects have been
// posted.
__device__ __forceinline__ void open_mailbox(uint64_t* mailbox) {
  FASTRBM_IN_CLUSTER(
      "mbarrier.init.shared::cta.b64 [%0], 1; fence.mbarrier_init.release.cluster;" : : "r"(
          shared_address(mailbox)) : "memory");
}

__device__ __forceinline__ void expect_mail(uint64_t* mailbox, int bytes) {
  FASTRBM_IN_CLUSTER(
      "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" : : "r"(shared_address(mailbox)),
      "r"(bytes) : "memory");
}

// Writes to block `rank`, and counts the bytes in that block's mailbox.
__device__ __forceinline__ void post(Fragment* own, const Fragment& x, uint64_t* mailbox,
                                     int rank) {
  FASTRBM_IN_CLUSTER(
      "{.reg .u32 to, box; mapa.shared::cluster.u32 to, %0, %2;"
      "mapa.shared::cluster.u32 box, %1, %2;"
      "st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [to], {%3, %4, %5, %6}, "
      "[box];}" : : "r"(shared_address(own)),
      "r"(shared_address(mailbox)), "r"(rank), "r"(x.pairs[0]), "r"(x.pairs[1]), "r"(x.pairs[2]),
      "r"(x.pairs[3]) : "memory");
}

// Waits for the end of the phase whose number has this parity.
__device__ __forceinline__ void await_mail(uint64_t* mailbox, uint32_t phase) {
  FASTRBM_IN_CLUSTER(
      "{.reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;"
      "@!done bra again;}" : : "r"(shared_address(mailbox)),
      "r"(phase) : "memory");
}

}  // namespace fastrbm::cuda
