// The gated affine step of a flow, and its gradients.
#pragma once

#include "cpu/flow_jobs.h"
#include "cpu/simd/functions.h"
#include "cpu/simd/patch.h"

namespace fastrbm::cpu::FASTRBM_ISA {
namespace {

FASTRBM_INLINE Floats gated(Floats x, Floats shift, const Gate& gate) {
  return fma(x, gate.open, shift * gate.shut);
}

// exp(-logit), from exp(-|logit|). That keeps 22 bits for as long as its reciprocal is finite.
FASTRBM_INLINE Floats odds_against(Floats logit, Floats odds) {
  return logit < 0.0f ? 1.0f / odds : odds;
}

// One tile of a step's three tensors.
struct GatedReaders {
  MatrixReader x, shift, logit;

  FASTRBM_INLINE GatedReaders(const GatedStep& step, int64_t column, int width)
      : x(step.x.from(0, column), width),
        shift(step.shift.from(0, column), width),
        logit(step.logit.from(0, column), width) {}
};

void gated_affine(const GatedStep& step, int64_t first, int rows, float* y, float* log_det) {
  double totals[kGatedRows] = {};
  for (int64_t column = 0; column < step.columns; column += kTile) {
    const int width = int(smaller(kTile, step.columns - column));
    const uint64_t valid = first_bits(width);
    GatedReaders readers(step, column, width);
    for (int64_t r = first; r < first + rows; ++r) {
      const Span x = readers.x(r), shift = readers.shift(r), logit = readers.logit(r);
      // Short loops, so that the processor can overlap the turns of each.
      Row result, odds;
      Floats total = {};
      const int vectors = (width + kLanes - 1) / kLanes;
      for (int v = 0; v < vectors; ++v) odds[v] = exp_unlimited(-abs(logit[v]));
      for (int v = 0; v < vectors; ++v) {
        total += lanes_at(valid, v) ? min(logit[v], Floats{}) - log1p(odds[v]) : Floats{};
      }
      for (int v = 0; v < vectors; ++v) {
        result[v] = step.inverse ? fma(x[v] - shift[v], odds_against(logit[v], odds[v]), x[v])
                                 : gated(x[v], shift[v], gate_of(logit[v], odds[v]));
      }
      write_row(y + r * step.columns + column, result, width);
      totals[r - first] += sum_lanes(total);
    }
  }
  for (int r = 0; r < rows; ++r) log_det[first + r] = float(step.inverse ? -totals[r] : totals[r]);
}

void gated_gradients(const GatedStep& step, int64_t first, int rows, const GatedGradients& job) {
  for (int64_t column = 0; column < step.columns; column += kTile) {
    const int width = int(smaller(kTile, step.columns - column));
    GatedReaders readers(step, column, width);
    MatrixReader grads(job.grad_y.from(0, column), width);
    for (int64_t r = first; r < first + rows; ++r) {
      const Span x = readers.x(r), shift = readers.shift(r), logit = readers.logit(r);
      const Span grad = grads(r);
      const float grad_log_det = job.grad_log_det(0, r);
      Row odds, of_x, of_shift, of_logit;
      const int vectors = (width + kLanes - 1) / kLanes;
      for (int v = 0; v < vectors; ++v) odds[v] = exp_unlimited(-abs(logit[v]));
      for (int v = 0; v < vectors; ++v) {
        const Gate gate = gate_of(logit[v], odds[v]);
        const Floats of_log_det = grad_log_det * gate.shut;
        if (step.inverse) {
          const Floats pull = grad[v] * odds_against(logit[v], odds[v]);
          of_x[v] = grad[v] + pull;
          of_shift[v] = -pull;
          of_logit[v] = fma(pull, shift[v] - x[v], -of_log_det);
        } else {
          of_x[v] = grad[v] * gate.open;
          of_shift[v] = grad[v] * gate.shut;
          of_logit[v] = fma(of_x[v] * gate.shut, x[v] - shift[v], of_log_det);
        }
      }
      const int64_t at = r * step.columns + column;
      write_row(job.x + at, of_x, width);
      write_row(job.shift + at, of_shift, width);
      write_row(job.logit + at, of_logit, width);
    }
  }
}

}  // namespace
}  // namespace fastrbm::cpu::FASTRBM_ISA
