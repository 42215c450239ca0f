// One lane's share of a tile: its parameters, its random numbers, and the checks of its values.
#pragma once

#include <cfloat>
#include <cmath>

#include "common/philox.h"
#include "common/units.h"
#include "cuda/hardware.h"

namespace fastrbm::cuda {

// [chain][word], as problem.h describes.
using Values = float[2][4];

// Adds up the values of a chain's four lanes. The whole warp must call it.
__device__ __forceinline__ double sum_of_chain(double value) {
  value += __shfl_xor_sync(0xFFFFFFFF, value, 1);
  return value + __shfl_xor_sync(0xFFFFFFFF, value, 2);
}

// The row in one of a team's places, or -1. Rows are dealt out a ladder at a time.
__device__ __forceinline__ int row_in(const Problem& problem, int place) {
  const int dealt = blockIdx.x / problem.team * problem.team_rows + place;
  if (place >= problem.team_rows || dealt >= problem.rows) return -1;
  return dealt % problem.rungs * problem.chains + dealt / problem.rungs;
}

struct Worker {
  int lane, group;
  int warp, warps;  // among those of its group
  int rank;         // the block's place in its team
  // A lane reads its inputs from `rows`. Its random numbers and results are those of `slots`, which
  // differ only after a swap. A lane without a row repeats the last, and writes nothing.
  uint32_t rows[2], slots[2];
  bool real[2];

  // Neighbouring warps have different schedulers, so a layer with few tiles still uses them all.
  // The shuffles tell the compiler that the lanes agree.
  __device__ __forceinline__ explicit Worker(const Problem& problem)
      : lane(threadIdx.x % kWarp),
        group(__shfl_sync(0xFFFFFFFF, threadIdx.x / kWarp % problem.groups, 0)),
        warp(__shfl_sync(0xFFFFFFFF, threadIdx.x / kWarp / problem.groups, 0)),
        warps(blockDim.x / kWarp / problem.groups),
        rank(blockIdx.x % problem.team) {
    FASTRBM_UNROLL
    for (int chain = 0; chain < 2; ++chain) {
      const int row = row_in(problem, group * kChains + lane / 4 + 8 * chain);
      real[chain] = row >= 0;
      slots[chain] = rows[chain] = real[chain] ? row : problem.rows - 1;
    }
  }

  // Odd layers are dealt from the last warp, so that a warp often has a half-sweep to get ready in.
  __device__ __forceinline__ int turn(int parity) const { return parity ? warps - 1 - warp : warp; }

  // Adds each chain's sum to this warp's row of the (team * warps, rows) `totals`.
  __device__ __forceinline__ void give(const Problem& problem, double* totals,
                                       const double (&sums)[2], bool fresh) const {
    FASTRBM_UNROLL
    for (int chain = 0; chain < 2; ++chain) {
      const double sum = sum_of_chain(sums[chain]);
      if (lane % 4 != 0 || !real[chain]) continue;
      double& total = totals[int64_t(rank * warps + warp) * problem.rows + slots[chain]];
      total = fresh ? sum : total + sum;
    }
  }
};

// Reports a bad value and turns it into NaN, which then spreads to the results.
__device__ __forceinline__ float require(bool good, float value, const Problem& problem,
                                         Fault fault, int layer) {
  if (good) return value;
  report(problem.faults + int(fault), layer + 1);
  return NAN;
}

__device__ __forceinline__ bool is_finite(float value) { return fabsf(value) <= FLT_MAX; }

struct Span {
  int begin, end;
};

// The columns between a layer's held ends. If it is wholly held, both are `columns`.
__device__ __forceinline__ Span free_columns(const Layer& layer, int columns) {
  if (!layer.held_ends) return {0, columns};
  const int front = int(__ldg(layer.held_ends)), back = int(__ldg(layer.held_ends + 1));
  return {front, front == columns ? columns : columns - back};
}

// A field is summed in parts: the held ends of both neighbours, and then their free spans.
constexpr int kHeldParts = 4, kParts = 6;

__device__ __forceinline__ int side_of(int part) {
  return part < kHeldParts ? part / 2 : part - kHeldParts;
}

__device__ __forceinline__ Span span_of(int part, Span free, int size) {
  return part >= kHeldParts ? free : part % 2 ? Span{free.end, size} : Span{0, free.begin};
}

// Bits and spins use the mean as their bias, and the variance as the gap between their values.
using Unit = GaussianUnit<float>;

__device__ __forceinline__ float between(float base, float end, float beta) {
  return base + beta * (end - base);
}

// One chain's row of each of a layer's tensors. The kind of layer is a template argument, so that
// the work on a tile has no branches and the units' instructions can overlap.
template <bool kGaussian>
class Row {
 public:
  static constexpr bool kIsGaussian = kGaussian;

  __device__ __forceinline__ Row(const Problem& problem, int index, uint32_t row)
      : problem_(problem),
        layer_(problem.layers[index]),
        index_(index),
        state_(layer_.state, row),
        location_(layer_.location, row),
        base_location_(layer_.base_location, row),
        variance_(layer_.variance, row),
        scale_(layer_.scale, row),
        base_variance_(layer_.base_variance, row),
        held_(layer_.held, row) {}

  __device__ __forceinline__ bool odd() const { return index_ % 2 == 1; }
  __device__ __forceinline__ bool held(int unit) const { return held_.read(unit, 0); }
  __device__ __forceinline__ float state(int unit) const { return state_.read(unit, 0.0f); }
  __device__ __forceinline__ float scale(int unit) const { return scale_.read(unit, 1.0f); }

  __device__ __forceinline__ Unit own(int unit) const {
    return {location_.read(unit, 0.0f), variance(variance_, unit, Fault::kVariance), scale(unit)};
  }

  __device__ __forceinline__ Unit at(int unit, float beta) const {
    const Unit end = own(unit);
    const float base = base_location_.read(unit, 0.0f);
    if (!kGaussian) return {between(base, end.mean, beta), end.variance, end.scale};
    return tempered(end, base, variance(base_variance_, unit, Fault::kBaseVariance), beta, odd());
  }

  // The state that a sweep starts from, checked if it is `used`.
  __device__ __forceinline__ float start(int unit, bool used) const {
    const float x = used ? state(unit) : 0.0f;
    const bool good = kGaussian ? is_finite(x) : x >= 1.0f - layer_.gap && x <= 1.0f;
    return require(good, x, problem_, Fault::kState, index_);
  }

 private:
  template <class T>
  struct Line {
    const T* data;
    int64_t stride;

    __device__ __forceinline__ Line(const Operand<T>& operand, uint32_t row)
        : data(operand.row(row)), stride(operand.unit_stride) {}

    __device__ __forceinline__ T read(int unit, T absent) const {
      return data ? __ldg(data + unit * stride) : absent;
    }
  };

  __device__ __forceinline__ float variance(const Line<float>& line, int unit, Fault fault) const {
    if (!kGaussian) return layer_.gap;
    const float value = line.read(unit, 1.0f);
    return require(value >= FLT_MIN && value <= FLT_MAX, value, problem_, fault, index_);
  }

  const Problem& problem_;
  const Layer& layer_;
  int index_;
  Line<float> state_, location_, base_location_, variance_, scale_, base_variance_;
  Line<uint8_t> held_;
};

// A `Row` of a plain problem, in registers. It knows only a lane's four units, as 0 to 3.
struct PlainRow {
  static constexpr bool kIsGaussian = false;
  Words location, base_location;
  float gap;
  bool is_odd;

  __device__ __forceinline__ bool odd() const { return is_odd; }
  __device__ __forceinline__ bool held(int) const { return false; }
  __device__ __forceinline__ float start(int, bool) const { return 0.0f; }
  __device__ __forceinline__ Unit own(int word) const { return {location.of[word], gap, 1.0f}; }

  __device__ __forceinline__ Unit at(int word, float beta) const {
    return {between(base_location.of[word], location.of[word], beta), gap, 1.0f};
  }
};

// One of a lane's values of a tile. Beyond the layer's last unit it repeats that, and is not
// `real`.
struct Site {
  int chain, word, unit;
  bool real;
};

// Calls visit(row, site) for each of a lane's eight values.
template <class AnyRow, class Visit>
__device__ __forceinline__ void for_each_site(const Problem& problem, int index,
                                              const Worker& worker, int tile, Visit visit) {
  const int units = problem.layers[index].units;
  FASTRBM_UNROLL
  for (int chain = 0; chain < 2; ++chain) {
    const AnyRow row(problem, index, worker.rows[chain]);
    FASTRBM_UNROLL
    for (int word = 0; word < 4; ++word) {
      const int unit = unit_of(tile, worker.lane % 4, word);
      visit(row, Site{chain, word, unit < units ? unit : units - 1, unit < units});
    }
  }
}

// The same with the rows that suit the layer.
template <class Visit>
__device__ __forceinline__ void for_each_unit(const Problem& problem, int index,
                                              const Worker& worker, int tile, Visit visit) {
  if (problem.layers[index].gaussian()) {
    for_each_site<Row<true>>(problem, index, worker, tile, visit);
  } else {
    for_each_site<Row<false>>(problem, index, worker, tile, visit);
  }
}

__device__ __forceinline__ void write(const Layer& layer, const Worker& worker, Site site,
                                      float x) {
  if (site.real && worker.real[site.chain]) {
    layer.out[int64_t(worker.slots[site.chain]) * layer.units + site.unit] = x;
  }
}

__device__ __forceinline__ float potential(const Unit& unit, float x, bool gaussian) {
  if (gaussian) return unit.potential(x);
  return x == 0.0f && unit.mean == -INFINITY ? 0.0f : -unit.mean * x;
}

__device__ __forceinline__ float exp_of_minus(float x) { return power_of_two(-1.442695041f * x); }

// log(1 + x) for x in [0, 1], good to 2 ulp: the series of 2 atanh(x / (2 + x)).
__device__ __forceinline__ float log_of_one_plus(float x) {
  const float ratio = __fdividef(x, 2.0f + x), square = ratio * ratio;
  float series = 2.0f / 13;
  FASTRBM_UNROLL
  for (int power = 11; power > 0; power -= 2) series = fmaf(series, square, 2.0f / power);
  return ratio * series;
}

__device__ __forceinline__ float log_partition(const Unit& unit, float tilt, bool gaussian) {
  if (gaussian) return unit.log_tilt(tilt) + 0.5f * (logf(unit.variance) + kLogTwoPi);
  const float field = unit.mean + tilt, off = unit.variance > 1.0f ? -field : 0.0f;
  return (field < 0.0f ? off : field) + log_of_one_plus(exp_of_minus(unit.variance * fabsf(field)));
}

__device__ __forceinline__ float expectation(const Unit& unit, float tilt, bool gaussian) {
  if (gaussian) return unit.expectation(tilt);
  const float gap = unit.variance;
  return gap / (1.0f + expf(-gap * (unit.mean + tilt))) + (1.0f - gap);
}

// `noise` is standard normal, or else 24 random bits.
__device__ __forceinline__ float draw(const Unit& unit, float tilt, float noise, bool gaussian) {
  if (gaussian) return unit.expectation(tilt) + sqrtf(unit.variance) * noise;
  const float logit = unit.variance * (unit.mean + tilt);
  const FiringTest<float> test = firing_test(noise, exp_of_minus(logit));
  const float x = test.lhs < test.rhs ? 1.0f : 1.0f - unit.variance;
  return logit != logit ? logit : x;
}

__device__ __forceinline__ Key read_key(const int64_t* key) {
  return {uint64_t(key[0]), uint64_t(key[1])};
}

template <int N>
__device__ __forceinline__ void encrypt(uint64_t (&counters)[N][4], Key key) {
  philox(counters, key.seed, [](uint64_t x, uint32_t by) { return wide_product(uint32_t(x), by); });
}

// Turns the words of two units, 16 apart, into their noise.
__device__ __forceinline__ void noise_from(uint32_t first, uint32_t second, bool gaussian,
                                           float& lower, float& upper) {
  if (gaussian) {
    const float radius = sqrtf(-2.0f * logf(float(first >> 1 | 1) * 0x1p-31f));
    float sine, cosine;
    sincospif(float(second >> 8) * 0x1p-23f, &sine, &cosine);
    lower = radius * cosine;
    upper = radius * sine;
  } else {
    lower = float(first >> 8);
    upper = float(second >> 8);
  }
}

__device__ __forceinline__ void fill_noise(Values& noise, Key key, const Worker& worker, int tile,
                                           bool gaussian) {
  const uint64_t group = 4 * tile + worker.lane % 4;
  uint64_t words[2][4] = {{group, worker.slots[0], key.offset, key.offset >> 32},
                          {group, worker.slots[1], key.offset, key.offset >> 32}};
  encrypt(words, key);
  FASTRBM_UNROLL
  for (int chain = 0; chain < 2; ++chain) {
    FASTRBM_UNROLL
    for (int word = 0; word < 4; word += 2) {
      noise_from(uint32_t(words[chain][word]), uint32_t(words[chain][word + 1]), gaussian,
                 noise[chain][word], noise[chain][word + 1]);
    }
  }
}

}  // namespace fastrbm::cuda
