// Compiled once for each instruction set. The table below is its only external symbol.
#include "cpu/simd/bernoulli.h"
#include "cpu/simd/categorical.h"
#include "cpu/simd/derivatives.h"
#include "cpu/simd/doubles.h"
#include "cpu/simd/gated.h"
#include "cpu/simd/in_place.h"
#include "cpu/simd/input.h"
#include "cpu/simd/inverse.h"
#include "cpu/simd/lists.h"
#include "cpu/simd/masked.h"
#include "cpu/simd/masked_dots.h"
#include "cpu/simd/masked_in_place.h"
#include "cpu/simd/means.h"
#include "cpu/simd/outer.h"
#include "cpu/simd/panels.h"
#include "cpu/simd/products.h"
#include "cpu/simd/real.h"
#include "cpu/simd/score.h"
#include "cpu/simd/slabs.h"
#include "cpu/simd/streams.h"
#include "cpu/simd/tables.h"
#include "cpu/simd/thin.h"
#include "cpu/simd/whole_rows.h"

namespace fastrbm::cpu::FASTRBM_ISA {

namespace {

bool draw(const Draw& job) {
  return job.patch.layer->is_real() ? draw_real(job) : draw_bernoulli(job);
}

}  // namespace

extern const Kernels kKernels;
const Kernels kKernels = {survey,
                          load,
                          pack_floats,
                          pack_integers,
                          coarsen,
                          count_changes,
                          list_changes,
                          sum_by_lists,
                          sum_by_tables,
                          sum_by_products,
                          sum_in_place,
                          add_sums,
                          are_in_range,
                          draw,
                          relax,
                          relax_lone,
                          score,
                          update_sites,
                          add_statistics,
                          write_state_gradients,
                          add_energies,
                          couple,
                          couple_lone,
                          read_bits,
                          add_outer,
                          multiply_thin,
                          masked_product,
                          masked_dots,
                          masked_in_place,
                          apply_slopes,
                          gated_affine,
                          gated_gradients,
                          invert_band,
                          load_visibles,
                          draw_slabs,
                          draw_visibles,
                          multiply_doubles,
                          apply_sigmoid,
                          sum_softplus,
                          log_sum_exp,
                          random_tile,
                          toss_coins};

}  // namespace fastrbm::cpu::FASTRBM_ISA
