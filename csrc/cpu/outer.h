// Gradients in the weights where the lower layer is sparse and binary, as images of digits are.
// Each function declines, by returning false, if a dense product would be faster or is needed.
#pragma once

#include <vector>

#include "cpu/runtime.h"

namespace fastrbm::cpu {

struct Batched {
  Matrix values;
  int64_t rows;
};

struct OuterProducts {
  int64_t rows, left_units, right_units;
  Matrix left, right, factors;  // the last is a column
};

// Writes the sum over the rows of factor * outer(left, right) to a contiguous matrix.
bool sum_outer_products(const OuterProducts& terms, float* out, const Runtime& runtime);

// A binary RBM and the rows of both phases. The biases are rows, and so are the shares, which run
// through one phase and then the other.
struct Contrast {
  int64_t visibles, hiddens;
  Matrix weight, visible_bias, hidden_bias;
  Batched phases[2];
  Matrix shares;
  const float* precision = nullptr;  // multiplies the rows, for a Gaussian RBM's dense contrast

  int64_t rows() const { return phases[0].rows + phases[1].rows; }
  bool is_contiguous() const {
    return weight.across == 1 && weight.down == hiddens && visible_bias.across == 1 &&
           hidden_bias.across == 1;
  }
  // Those of a step in which the rows of a phase count equally.
  std::vector<float> equal_shares(float rate) const {
    std::vector<float> all(rows(), -rate / phases[1].rows);
    std::fill_n(all.begin(), phases[0].rows, rate / phases[0].rows);
    return all;
  }
};

// One of `count` parts of a job. It takes some rows of both phases, so that their gradients cancel
// before they are added to those of the other parts.
class ContrastPart {
 public:
  ContrastPart(const Contrast& whole, int64_t index, int64_t count);

  // Puts `energies` where they belong among those of the whole job.
  void place_energies(float* all) const;

  Contrast job;
  std::vector<float> energies;

 private:
  int64_t starts_[2];
  std::vector<float> shares_;
};

// Contiguous: each row's free energy, and the gradients of the sum of those times their shares.
struct Contrasted {
  float *energies, *weight, *visible_bias, *hidden_bias;
};

// From a tile's sums, [row][64], writes its means without padding and adds its part of the
// energies.
void score_tile(const Contrast& job, int64_t tile, int64_t rows, const float* sums, float* means,
                double* energies, const Kernels& kernels);

// Takes each tile of hidden units from its sums to its gradient without leaving the cache. It also
// declines if an energy is not finite.
bool contrast(const Contrast& job, const Contrasted& out, const Runtime& runtime);

// Moves the job's parameters, in place, by `rate` down the contrast in which the rows of a phase
// count equally. If it declines, it has written nothing.
bool descend(Contrast job, float rate, const Runtime& runtime);

}  // namespace fastrbm::cpu
