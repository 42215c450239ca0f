// The field that a categorical layer's indices give, for the energies.
#include <cmath>

#include "cuda/flat.h"

namespace fastrbm::cuda {
namespace {

// Neighbouring threads read neighbouring weights of the same rows.
__global__ void __launch_bounds__(kThreads) sum_rows(const __grid_constant__ Gathering job) {
  for_each_index(job.rows * job.columns, [&](int64_t i) {
    const int64_t* indices = job.indices + i / job.columns * job.sites;
    const float* column = job.weight.data + i % job.columns * job.weight.unit_stride;
    float total = 0;
    for (int64_t site = 0; site < job.sites; ++site) {
      const int64_t index = indices[site];
      const bool good = index >= 0 && index < job.categories;
      total += good ? __ldg(column + (site * job.categories + index) * job.weight.row_stride) : NAN;
    }
    job.out[i] = total;
  });
}

}  // namespace

void gather_rows(int device, const Gathering& job, void* stream) {
  launch(sum_rows, device, shape_for(job.rows * job.columns), stream, job);
}

}  // namespace fastrbm::cuda
