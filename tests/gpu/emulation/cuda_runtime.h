// Stands in for CUDA's header, so that the real kernels and launch code run on the CPU.
//
// Each thread is a fiber, and the blocks of one cluster run together. Only real barriers order
// fibers for ThreadSanitizer. Races between clusters go unseen, and so does the tensor cores'
// rounding.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <functional>

#define __global__
#define __device__
#define __host__
#define __forceinline__ inline
#define __noinline__
#define __grid_constant__
#define __launch_bounds__(...)

// For the emulation's own bookkeeping, which stands for registers and hardware.
#define UNWATCHED __attribute__((no_sanitize("thread")))

struct dim3 {
  unsigned x, y, z;
  dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};

enum cudaError_t { cudaSuccess, cudaErrorInvalidValue };
enum cudaDeviceAttr {
  cudaDevAttrComputeCapabilityMajor,
  cudaDevAttrMultiProcessorCount,
  cudaDevAttrMaxSharedMemoryPerBlockOptin,
};
enum cudaFuncAttribute {
  cudaFuncAttributeMaxDynamicSharedMemorySize,
  cudaFuncAttributeNonPortableClusterSizeAllowed,
};
enum cudaLaunchAttributeID { cudaLaunchAttributeClusterDimension };
using cudaStream_t = struct Stream*;

struct cudaLaunchAttribute {
  cudaLaunchAttributeID id;
  struct {
    dim3 clusterDim;
  } val;
};

struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  size_t dynamicSmemBytes;
  cudaStream_t stream;
  cudaLaunchAttribute* attrs;
  unsigned numAttrs;
};

namespace emulation {

// What a lane shows to its warp.
struct Offer {
  uint32_t words[6];
};

void sync_warp();
void sync_block();
void sync_cluster();
char* shared_memory(int rank = -1);  // by default this block's
// Waits for the whole warp, and returns all 32 offers. This orders no other memory.
const Offer* exchange(const Offer& offer);

// An mbarrier with one arrival in each phase, which also waits for its count of bytes to be 0.
void open_mailbox(uint64_t* mailbox);
void count_mail(uint64_t* mailbox, int arrivals, int bytes);
void await_mail(uint64_t* mailbox, uint32_t phase);

cudaError_t allow(const void* kernel, cudaFuncAttribute name, int value);
cudaError_t count_clusters(int* count, const cudaLaunchConfig_t& config, const void* kernel);
cudaError_t run(const cudaLaunchConfig_t& config, const void* kernel, std::function<void()> body);

}  // namespace emulation

// These are read while other fibers are suspended, so each switch sets them.
extern dim3 threadIdx, blockIdx, blockDim, gridDim;

inline void __syncwarp() { emulation::sync_warp(); }
inline void __syncthreads() { emulation::sync_block(); }

template <class T>
T __ldg(const T* address) {
  return *address;
}

inline float __uint_as_float(uint32_t bits) {
  float value;
  std::memcpy(&value, &bits, 4);
  return value;
}

inline uint32_t __float_as_uint(float value) {
  uint32_t bits;
  std::memcpy(&bits, &value, 4);
  return bits;
}

inline float __fdividef(float x, float y) { return x / y; }
inline float __fsqrt_rn(float x) { return std::sqrt(x); }

inline int __double2loint(double value) {
  uint64_t bits;
  std::memcpy(&bits, &value, 8);
  return int(uint32_t(bits));
}

template <class T>
UNWATCHED T __shfl_sync(unsigned, T value, int lane) {
  union {
    uint32_t words[2];
    T value;
  } bits = {};
  bits.value = value;
  const emulation::Offer* offers = emulation::exchange({{bits.words[0], bits.words[1]}});
  const emulation::Offer& other = offers[lane];
  bits.words[0] = other.words[0], bits.words[1] = other.words[1];
  return bits.value;
}

template <class T>
UNWATCHED T __shfl_xor_sync(unsigned mask, T value, int distance) {
  return __shfl_sync(mask, value, threadIdx.x % 32 ^ distance);
}

UNWATCHED inline int __all_sync(unsigned, int predicate) {
  const emulation::Offer* offers = emulation::exchange({{predicate != 0}});
  for (int lane = 0; lane < 32; ++lane) {
    if (!offers[lane].words[0]) return 0;
  }
  return 1;
}

inline void sincospif(float x, float* sine, float* cosine) {
  *sine = float(std::sin(M_PI * x)), *cosine = float(std::cos(M_PI * x));
}

inline cudaError_t cudaGetLastError() { return cudaSuccess; }
inline const char* cudaGetErrorString(cudaError_t) { return "invalid argument"; }
inline cudaError_t cudaSetDevice(int device) {
  return device ? cudaErrorInvalidValue : cudaSuccess;
}
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr name, int device);

template <class Kernel>
cudaError_t cudaFuncSetAttribute(Kernel* kernel, cudaFuncAttribute name, int value) {
  return emulation::allow(reinterpret_cast<const void*>(kernel), name, value);
}

template <class Kernel>
cudaError_t cudaOccupancyMaxActiveClusters(int* count, Kernel* kernel,
                                           const cudaLaunchConfig_t* config) {
  return emulation::count_clusters(count, *config, reinterpret_cast<const void*>(kernel));
}

template <class... Parameters>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               const Parameters&... arguments) {
  static_assert((sizeof(Parameters) + ...) <= 4096, "a launch takes 4 KB of parameters");
  return emulation::run(*config, reinterpret_cast<const void*>(kernel),
                        [&] { kernel(arguments...); });
}
