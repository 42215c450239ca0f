// One lane's share of a tile: its parameters, its random numbers, and the checks of its values.
#pragma once

#include <cfloat>
#include <cmath>
#include <type_traits>

#include "common/philox.h"
#include "cuda/units.h"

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

// One chain's row of each of a layer's tensors. The kind of unit is a template argument, so that
// the work on a tile has no branches and the units' instructions can overlap. The row of bits also
// reads the state, the scale and the clamp of any other layer.
template <class AnyUnit = Bit>
class Row {
 public:
  using Unit = AnyUnit;

  __device__ __forceinline__ Row(const Problem& problem, int index, uint32_t row)
      : problem_(problem),
        layer_(problem.layers[index]),
        index_(index),
        state_(layer_.state, row),
        scale_(layer_.scale, row),
        held_(layer_.held, row) {
    FASTRBM_UNROLL
    for (int i = 0; i < Unit::kParameters; ++i) {
      own_[i] = {problem.parameters[layer_.first_parameter + i], row};
      base_[i] = {problem.parameters[layer_.first_of_base + i], row};
    }
  }

  __device__ __forceinline__ bool odd() const { return index_ % 2 == 1; }
  __device__ __forceinline__ bool held(int unit) const { return held_.read(unit, 0); }
  __device__ __forceinline__ float state(int unit) const { return state_.read(unit, 0.0f); }
  __device__ __forceinline__ float scale(int unit) const { return scale_.read(unit, 1.0f); }

  __device__ __forceinline__ Unit own(int unit) const {
    float values[Unit::kParameters];
    read(values, own_, unit, Fault::kVariance);
    if constexpr (kIsBit) {
      return {values[0], layer_.gap, scale(unit)};
    } else {
      return Unit::of(values, scale(unit));
    }
  }

  __device__ __forceinline__ Unit at(int unit, float beta) const {
    const Unit end = own(unit);
    float base[Unit::kParameters];
    read(base, base_, unit, Fault::kBaseVariance);
    return end.tempered(base, beta, odd());
  }

  // The state that a sweep starts from, checked if it is `used`.
  __device__ __forceinline__ float start(int unit, bool used) const {
    const float x = used ? state(unit) : 0.0f;
    const bool good = kIsBit ? x >= 1.0f - layer_.gap && x <= 1.0f : is_finite(x);
    return require(good, x, problem_, Fault::kState, index_);
  }

 private:
  static constexpr bool kIsBit = std::is_same_v<Unit, Bit>;

  template <class T>
  struct Line {
    const T* data;
    int64_t stride;

    Line() = default;
    __device__ __forceinline__ Line(const Operand<T>& operand, uint32_t row)
        : data(operand.row(row)), stride(operand.unit_stride) {}

    __device__ __forceinline__ T read(int unit) const { return __ldg(data + unit * stride); }
    __device__ __forceinline__ T read(int unit, T absent) const {
      return data ? read(unit) : absent;
    }
  };

  __device__ __forceinline__ void read(float* values, const Line<float>* lines, int unit,
                                       Fault fault) const {
    FASTRBM_UNROLL
    for (int i = 0; i < Unit::kParameters; ++i) {
      const float x = lines[i].read(unit);
      const bool good = !(Unit::kPositive >> i & 1) || (x >= FLT_MIN && x <= FLT_MAX);
      values[i] = require(good, x, problem_, fault, index_);
    }
  }

  const Problem& problem_;
  const Layer& layer_;
  int index_;
  Line<float> state_, scale_, own_[Unit::kParameters], base_[Unit::kParameters];
  Line<uint8_t> held_;
};

// A `Row` of a plain problem, in registers. It knows only a lane's four units, as 0 to 3.
struct PlainRow {
  using Unit = Bit;
  Words bias, base_bias;
  float gap;
  bool is_odd;

  __device__ __forceinline__ bool odd() const { return is_odd; }
  __device__ __forceinline__ bool held(int) const { return false; }
  __device__ __forceinline__ float start(int, bool) const { return 0.0f; }
  __device__ __forceinline__ Bit own(int word) const { return {bias.of[word], gap, 1.0f}; }

  __device__ __forceinline__ Bit at(int word, float beta) const {
    return own(word).tempered(base_bias.of + word, beta, is_odd);
  }
};

template <Scope kScope, class Visit, class First, class... Rest>
__device__ __forceinline__ auto visit_row(Kinds<First, Rest...>, Kind kind, Visit visit) {
  if constexpr (kScope == Scope::kAny || is_light(First::kKind)) {
    if (kind == First::kKind) return visit(Tag<Row<First>>{});
  }
  if constexpr (sizeof...(Rest) > 0) {
    return visit_row<kScope>(Kinds<Rest...>{}, kind, visit);
  } else {
    return visit(Tag<Row<>>{});
  }
}

// Returns visit(Tag<the row that suits the layer>{}).
template <Scope kScope, class Visit>
__device__ __forceinline__ auto visit_row(const Layer& layer, Visit visit) {
  return visit_row<kScope>(RealKinds<Math>{}, layer.kind, visit);
}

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
template <Scope kScope, class Visit>
__device__ __forceinline__ void for_each_unit(const Problem& problem, int index,
                                              const Worker& worker, int tile, Visit visit) {
  visit_row<kScope>(problem.layers[index], [&](auto tag) {
    for_each_site<typename decltype(tag)::Type>(problem, index, worker, tile, visit);
  });
}

__device__ __forceinline__ void write(const Layer& layer, const Worker& worker, Site site,
                                      float x) {
  if (site.real && worker.real[site.chain]) {
    layer.out[int64_t(worker.slots[site.chain]) * layer.units + site.unit] = x;
  }
}

__device__ __forceinline__ Key read_key(const int64_t* key) {
  return {uint64_t(key[0]), uint64_t(key[1])};
}

template <int N>
__device__ __forceinline__ void encrypt(uint64_t (&counters)[N][4], Key key) {
  philox(counters, key.seed, [](uint64_t x, uint32_t by) { return wide_product(uint32_t(x), by); });
}

// Turns the words of two units, 16 apart, into their noise.
__device__ __forceinline__ void noise_from(uint32_t first, uint32_t second, bool normal,
                                           float& lower, float& upper) {
  if (normal) {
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
                                           bool normal) {
  const uint64_t group = 4 * tile + worker.lane % 4;
  uint64_t words[2][4] = {{group, worker.slots[0], key.offset, key.offset >> 32},
                          {group, worker.slots[1], key.offset, key.offset >> 32}};
  encrypt(words, key);
  FASTRBM_UNROLL
  for (int chain = 0; chain < 2; ++chain) {
    FASTRBM_UNROLL
    for (int word = 0; word < 4; word += 2) {
      noise_from(uint32_t(words[chain][word]), uint32_t(words[chain][word + 1]), normal,
                 noise[chain][word], noise[chain][word + 1]);
    }
  }
}

}  // namespace fastrbm::cuda
