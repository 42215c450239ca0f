// The accuracy of csrc/cpu/simd/functions.h. A program of its own, as it is compiled with the flags
// of one instruction set.
#include "cpu/simd/functions.h"

#include <math.h>
#include <stdio.h>

namespace simd = fastrbm::cpu::FASTRBM_ISA;

namespace {

constexpr int kPoints = 1 << 18;

double ulps(float value, double exact) {
  return fabs(value - exact) / ldexp(1, ilogb(exact == 0 ? 0x1p-126 : exact) - 23);
}

// error(i, lane) is that at the i-th point, in ulps. The header promises "about two".
template <class Error>
bool accurate(const char* name, Error error) {
  double worst = 0;
  for (int i = 0; i <= kPoints && !isnan(worst); ++i) {
    const double here = error(i, i % simd::kLanes);
    if (!(here <= worst)) worst = here;
  }
  printf("%s errs by up to %.2f ulps\n", name, worst);
  return worst < 3;
}

double exp_error(int i, int lane) {
  const float x = simd::kLogitLimit * (2.0 * i / kPoints - 1);
  return ulps(simd::exp(simd::splat(x))[lane], exp(double(x)));
}

// Over `low` to `high`, and as densely in each binade of the numbers from 2^-30 to 1 with high's
// sign.
template <class Function>
auto error_of(Function function, double (*exact)(double), double low, double high) {
  return [=](int i, int lane) {
    const double share = double(i) / kPoints;
    const float x = i % 2 ? low + (high - low) * share : copysign(exp2(-30 * share), high);
    return ulps(function(simd::splat(x))[lane], exact(x));
  };
}

double sigmoid(double x) { return 1 / (1 + exp(-x)); }

double log_error_at(float x, int lane) {
  return ulps(simd::log(simd::splat(x))[lane], log(double(x)));
}

double log_error(int i, int lane) { return log_error_at(exp2(253.9 * i / kPoints - 126), lane); }
double log_error_near_one(int i, int lane) { return log_error_at(0.5 + 1.5 * i / kPoints, lane); }

// In ulps of the numbers just below 1, since the direction is a unit vector.
double direction_error(int i, int lane) {
  const uint32_t turn = (uint32_t(i) * 64 + i % 64) & 0xFFFFFF;
  const simd::Direction found = simd::direction(simd::Words{} + turn);
  const double angle = turn * 0x1p-24 * 2 * M_PI;
  return hypot(found.cos[lane] - cos(angle), found.sin[lane] - sin(angle)) * 0x1p24;
}

}  // namespace

int main() {
  bool good = accurate("exp", exp_error);
  good &= accurate("log", log_error);
  good &= accurate("log near 1", log_error_near_one);
  good &= accurate("direction", direction_error);
  using simd::Floats;
  good &= accurate("exp_unlimited",
                   error_of([](Floats x) { return simd::exp_unlimited(x); }, exp, -87, 88.7));
  good &= accurate("expm1", error_of([](Floats x) { return simd::expm1(x); }, expm1, 0, -50));
  good &= accurate("log1p", error_of([](Floats x) { return simd::log1p(x); }, log1p, 0, 1));
  good &= accurate("tanh", error_of([](Floats x) { return simd::tanh(x); }, tanh, -12, 12));
  good &= accurate("sigmoid",
                   error_of([](Floats x) { return simd::gate_of(x).open; }, sigmoid, -87, 20));
  return good ? 0 : 1;
}
