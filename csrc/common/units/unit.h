// What a kind of real unit gives the kernels. fastrbm/units has the same formulas in torch.
//
// A kind is a template over `Math`, which names a number type and five functions of it:
//   Real               a float, or a vector of floats
//   fma, abs, sqrt
//   exp(x)             for x <= 0. Below -40, anything from 0 to exp(-40) will do.
//   log(x)             for positive, normal x
// Each gives a NaN for a NaN.
//
// It has these members, none of which branches. A NaN among the arguments gives a NaN.
//   kKind, kParameters, kPositive, kNoise, kNeedsInput    its `Traits`
//   of(parameters, scale)      a unit, from an array in the order of its tensors
//   parameters(out), scale     the same back
//   energy(x), slope(x)        and its derivative
//   log_partition(input)
//   log_varying(input)         the same, less a part that the input does not change
//   log_constant_over(other)   that part, less another unit's; only positive parameters enter it
//   mean(input)
//   sample(input, noise)
//   widest()                   the standard deviation of its widest peak
//   tempered(base, beta, odd)  the unit on its path from an array of base parameters
//   statistics(x, out)         the derivatives of minus the energy in the parameters
//   mean_statistics(mean, input, out)    their means
// An input is the scaled sum over the unit's neighbours.
#pragma once

#include <cstdint>

#include "common/attributes.h"

namespace fastrbm {

// How a layer's values are stored, which is all that an engine may branch on.
enum class Storage { kBit, kIndex, kReal };

// The kinds that code other than their own must name. Any other has its number in its own header.
enum class Kind { kBernoulli = 0, kGaussian = 1, kSpin = 2, kCategorical = 3 };

enum class Noise {
  kBits,     // word >> 8
  kUniform,  // ((word >> 9) + 1/2) / 2^23
  kNormal,   // Box-Muller, on the words of two units that are 16 apart
};

struct Traits {
  int parameters;     // 0 if there is no such kind
  uint32_t positive;  // a bit for each parameter that must be
  Noise noise;
  Storage storage;
  bool needs_input = false;  // for `mean_statistics`, which may otherwise be given any
};

// The uniform noise, from the top 23 bits of a word as a number.
template <class Real>
FASTRBM_INLINE Real uniform_of(Real top_bits) {
  return (top_bits + 0.5f) * 0x1p-23f;
}

}  // namespace fastrbm
