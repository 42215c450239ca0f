// The kernels of a model with a categorical layer, which fastrbm/_backends/stepwise.py describes.
#include "cuda/flat.h"
#include "cuda/tile.h"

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

// The sums run in order, so that a category without mass cannot be picked by their rounding.
__device__ __forceinline__ int64_t pick(const float* logits, int categories, float bits) {
  float most = logits[0], total = 0;
  for (int c = 1; c < categories; ++c) most = fmaxf(most, logits[c]);
  for (int c = 0; c < categories; ++c) total += expf(logits[c] - most);
  const float share = (bits + 0.5f) * 0x1p-24f * total;
  int index = 0;
  total = 0;
  for (int c = 0; c < categories; ++c) index += (total += expf(logits[c] - most)) < share;
  return share != share ? -1 : index;
}

__global__ void __launch_bounds__(kThreads) draw_columns(const __grid_constant__ Drawing job) {
  const Key key = read_key(job.key);
  const uint64_t position = key.offset + uint64_t(job.offset);
  for_each_index(job.rows * job.columns, [&](int64_t i) {
    const uint64_t column = i % job.columns, row = i / job.columns;
    uint64_t words[1][4] = {{column / 64 * 16 + column % 16, row, position, position >> 32}};
    encrypt(words, key);
    const uint64_t even = column & 32 ? words[0][2] : words[0][0],
                   odd = column & 32 ? words[0][3] : words[0][1];
    const float bits = float(uint32_t(column & 16 ? odd : even) >> 8);
    if (job.categories > 1) {
      static_cast<int64_t*>(job.out)[i] =
          pick(job.logits + i * job.categories, job.categories, bits);
    } else {
      static_cast<float*>(job.out)[i] = draw({job.logits[i], 1.0f, 1.0f}, 0.0f, bits, false);
    }
  });
}

}  // namespace

void gather_rows(int device, const Gathering& job, void* stream) {
  launch(sum_rows, device, shape_for(job.rows * job.columns), stream, job);
}

void draw_from(int device, const Drawing& job, void* stream) {
  launch(draw_columns, device, shape_for(job.rows * job.columns), stream, job);
}

}  // namespace fastrbm::cuda
