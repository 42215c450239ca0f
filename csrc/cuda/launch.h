// Checked calls of the CUDA runtime.
#pragma once

#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#include "cuda/plan.h"

namespace fastrbm::cuda {

inline void check(cudaError_t error, const char* doing) {
  if (error == cudaSuccess) return;
  cudaGetLastError();  // Leaves no stale error for the next call.
  throw std::runtime_error(std::string(doing) + " failed: " + cudaGetErrorString(error));
}

inline int attribute(cudaDeviceAttr name, int device) {
  int value = 0;
  check(cudaDeviceGetAttribute(&value, name, device), "asking about the device");
  return value;
}

inline int64_t divide_up(int64_t size, int64_t by) { return (size + by - 1) / by; }

struct Shape {
  dim3 blocks;
  int threads, shared_bytes = 0, most_shared_bytes = 0, cluster = 1;
};

inline Shape shape_of(const Plan& plan) {
  return {dim3(unsigned(plan.blocks)), plan.problem.groups * plan.warps * kWarp, plan.shared_bytes,
          plan.most_shared_bytes, plan.problem.team};
}

// Readies a kernel for a shape, and calls use(the configuration of its launch).
template <class Kernel, class Use>
void configure(Kernel* kernel, int device, Shape shape, void* stream, Use use) {
  // The caller has made this torch's current device; a thread may not have its context yet.
  check(cudaSetDevice(device), "choosing the device");
  if (shape.shared_bytes > 48 * 1024) {
    // Always the device's limit, so that calls from several threads cannot undercut each other.
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               shape.most_shared_bytes),
          "reserving shared memory");
  }
  if (shape.cluster > 8) {
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeNonPortableClusterSizeAllowed, 1),
          "allowing large clusters");
  }
  cudaLaunchAttribute cluster = {};
  cluster.id = cudaLaunchAttributeClusterDimension;
  cluster.val.clusterDim.x = shape.cluster;
  cluster.val.clusterDim.y = cluster.val.clusterDim.z = 1;
  cudaLaunchConfig_t config = {};
  config.gridDim = shape.blocks;
  config.blockDim = dim3(shape.threads);
  config.dynamicSmemBytes = shape.shared_bytes;
  config.stream = static_cast<cudaStream_t>(stream);
  config.attrs = &cluster;
  config.numAttrs = shape.cluster > 1;
  use(&config);
}

template <class... Parameters>
void launch(void (*kernel)(Parameters...), int device, Shape shape, void* stream,
            const Parameters&... arguments) {
  configure(kernel, device, shape, stream, [&](const cudaLaunchConfig_t* config) {
    check(cudaLaunchKernelEx(config, kernel, arguments...), "launching a kernel");
  });
}

// Launches the blocks that a plan calls for.
template <class... Parameters>
void launch(void (*kernel)(Parameters...), const Plan& plan, void* stream,
            const Parameters&... arguments) {
  launch(kernel, plan.device, shape_of(plan), stream, arguments...);
}

}  // namespace fastrbm::cuda
