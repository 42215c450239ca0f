// What a kind of real unit gives the kernels. fastrbm/units has the same formulas in torch.
//
// A kind is a template over `Math`, which names a number type and five functions of it:
//   Real               a float, or a vector of floats
//   fma, abs, sqrt
//   exp(x)             for x <= 0. Below -40, anything from 0 to exp(-40) will do.
//   log(x)             for positive, normal x
//
// It has these members, none of which branches. A NaN among the arguments gives a NaN.
//   kKind, kParameters, kPositive, kNoise    its `Traits`
//   of(parameters, scale)                    a unit, from an array in the order of its tensors
//   scale
//   energy(x)
//   log_partition(input)                     log_varying(input) + log_constant()
//   mean(input)
//   sample(input, noise)
//   tempered(base, beta, odd)                the unit on its path from an array of base parameters
//   statistics(x, out)                       the derivatives of minus the energy in the parameters
//   mean_statistics(input, out)              their means
// An input is the scaled sum over the unit's neighbours.
#pragma once

#include <cstdint>

#include "common/attributes.h"

namespace fastrbm {

// How a layer's values are stored, which is all that an engine may branch on.
enum class Storage { kBit, kIndex, kReal };

// The kinds that are not real. A real kind has its number in its own header.
enum class Kind { kBernoulli = 0, kSpin = 2, kCategorical = 3, kGaussian = 1 };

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
};

// The uniform noise, from the top 23 bits of a word as a number.
template <class Real>
FASTRBM_INLINE Real uniform_of(Real top_bits) {
  return (top_bits + 0.5f) * 0x1p-23f;
}

}  // namespace fastrbm
