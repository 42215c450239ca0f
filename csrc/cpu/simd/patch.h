// Moving one row of a patch between the caller's strided tensors, the buffers and registers.
#pragma once

#include "cpu/simd/vector.h"

namespace fastrbm::cpu::FASTRBM_ISA {
namespace {

using Row = Floats[kVectors];

// How early a row of the caller's is asked for.
constexpr int kRowsAhead = 8;

FASTRBM_INLINE int width_of(const Layer& layer, int64_t tile) {
  return int(smaller(kTile, layer.units - tile * kTile));
}

FASTRBM_INLINE uint64_t first_bits(int count) { return ~uint64_t(0) >> (kTile - count); }

// All ones in the lanes of vector v whose bit is set in a row's 64.
FASTRBM_INLINE Ints lanes_at(uint64_t bits, int v) { return lanes_of(bits >> (v * kLanes)); }

// 64 consecutive floats.
struct Span {
  const float* data;
  FASTRBM_INLINE Floats operator[](int v) const { return read<Floats>(data + v * kLanes); }
};

// Returns `width` strided floats as a Span: in place if they fill one, or else copied to the front
// of `stage`.
const float* staged(const float* from, int64_t stride, int width, float* stage) {
  if (stride == 1 && width == kTile) return from;
  int i = 0;
  if (stride == 1) {
    for (; i + kLanes <= width; i += kLanes) write(stage + i, read<Floats>(from + i));
    // A vector that is read just after it was stored float by float waits for all of the stores.
    if (i < width) {
      const Floats rest = read_first(from + i, width - i);
      write(stage + i, lanes_of(first_bits(width - i)) ? rest : read<Floats>(stage + i));
    }
    return stage;
  } else if (stride == 0) {
    for (; i + kLanes <= width; i += kLanes) write(stage + i, splat(*from));
  } else if (stride == 2) {
    for (; i + kLanes <= width; i += kLanes) write(stage + i, read_alternate(from + 2 * i));
  }
  for (; i < width; ++i) stage[i] = from[i * stride];
  return stage;
}

// Writes the first `width` floats of a row.
FASTRBM_INLINE void write_row(float* to, const Floats* x, int width) {
  // With a loop of variable length, the compiler would call memcpy.
  FASTRBM_UNROLL
  for (int v = 0; v < kVectors; ++v) {
    if ((v + 1) * kLanes <= width) write(to + v * kLanes, x[v]);
  }
  const int whole = width / kLanes, rest = width % kLanes;
  if (whole < kVectors && rest) write_first(to + whole * kLanes, x[whole], rest);
}

// Presents a tile of a matrix as a Span per row. Missing columns read as zero.
class MatrixReader {
 public:
  FASTRBM_INLINE MatrixReader(Matrix matrix, int width) : matrix_(matrix), width_(width) {}

  // Valid until the next call.
  FASTRBM_INLINE Span operator()(int64_t row) {
    return {staged(matrix_.data + row * matrix_.down, matrix_.across, width_, stage_)};
  }

 private:
  alignas(64) float stage_[kTile] = {};
  Matrix matrix_;
  int width_;
};

struct Filled {
  constexpr explicit Filled(float value) {
    for (float& x : values) x = value;
  }
  alignas(64) float values[kTile] = {};
};
constexpr Filled kZeros(0.0f), kOnes(1.0f);

// Presents a tile of an operand as a Span per row, copying only what is strided or ragged.
// Missing units, and all units of an absent operand, read as `fill`.
class Reader {
 public:
  FASTRBM_INLINE Reader(const Operand<float>& operand, int64_t tile, int width, const Filled& fill)
      : operand_(operand), offset_(tile * kTile * operand.unit_stride), width_(width) {
    if (!operand.data) {
      shared_ = fill.values;
      return;
    }
    for (int v = 0; width < kTile && v < kVectors; ++v) {
      write(stage_ + v * kLanes, splat(fill.values[0]));
    }
    if (!operand.n_axes) shared_ = fetch(0);
  }
  Reader(const Reader&) = delete;

  // Valid until the next call.
  FASTRBM_INLINE Span operator()(int64_t row) { return {shared_ ? shared_ : fetch(row)}; }

  // As that, but only the vectors that hold units may be read. Whole ones need no copy.
  FASTRBM_INLINE Span leading(int64_t row) {
    if (shared_ || operand_.unit_stride != 1 || width_ % kLanes) return (*this)(row);
    return {operand_.row(row) + offset_};
  }

 private:
  const float* fetch(int64_t row) {
    return staged(operand_.row(row) + offset_, operand_.unit_stride, width_, stage_);
  }

  alignas(64) float stage_[kTile];
  const Operand<float>& operand_;
  const float* shared_ = nullptr;
  int64_t offset_;
  int width_;
};

// A bit for each clamped unit of a tile in one row.
uint64_t held_bits(const Operand<uint8_t>& clamp, int64_t tile, int width, int64_t row) {
  const uint8_t* from = clamp.row(row) + tile * kTile * clamp.unit_stride;
  if (clamp.unit_stride == 0) return *from ? first_bits(width) : 0;
  uint64_t bits = 0;
  int i = 0;
  if (clamp.unit_stride == 1) {
    for (; i + 8 <= width; i += 8) {
      // Set each non-zero byte's top bit; the product then gathers those eight in its top byte.
      constexpr uint64_t kLow = 0x7F7F7F7F7F7F7F7F;
      const uint64_t bytes = read<uint64_t>(from + i);
      bits |= ((((bytes & kLow) + kLow) | bytes) & ~kLow) * 0x0002040810204081 >> 56 << i;
    }
  }
  for (; i < width; ++i) bits |= uint64_t(from[i * clamp.unit_stride] != 0) << i;
  return bits;
}

// A patch of a layer's tensors. Rows are counted from the start of the patch.
class PatchView {
 public:
  FASTRBM_INLINE explicit PatchView(const Patch& patch)
      : layer(*patch.layer),
        width(width_of(layer, patch.tile)),
        vectors((width + kLanes - 1) / kLanes),
        valid(first_bits(width)),
        patch_(patch),
        state_(layer.state, patch.tile, width, kZeros),
        scale_(layer.scale, patch.tile, width, kOnes) {}

  FASTRBM_INLINE Span state(int64_t r) { return state_(patch_.first_row + r); }
  FASTRBM_INLINE Span leading_state(int64_t r) { return state_.leading(patch_.first_row + r); }
  // Rows lie too far apart for the hardware to prefetch them.
  FASTRBM_INLINE void prefetch_state(int64_t r) const {
    if (layer.state.n_axes != 1 || layer.state.unit_stride != 1 || r >= patch_.rows) return;
    const float* from = layer.state.row(patch_.first_row + r) + patch_.tile * kTile;
    for (int i = 0; i < width; i += 16) __builtin_prefetch(from + i);
  }
  FASTRBM_INLINE Span scale(int64_t r) { return scale_(patch_.first_row + r); }

  FASTRBM_INLINE uint64_t held(int64_t r) const {
    return layer.clamp.data ? held_bits(layer.clamp, patch_.tile, width, patch_.first_row + r) : 0;
  }

  FASTRBM_INLINE void output(int64_t r, const Floats* x) const {
    float* to = layer.out + (patch_.first_row + r) * layer.units + patch_.tile * kTile;
    for (int i = 0; r + kRowsAhead < patch_.rows && i < width; i += 16) {
      __builtin_prefetch(to + kRowsAhead * layer.units + i, 1);
    }
    if (width == kTile) {
      for (int v = 0; v < kVectors; ++v) write(to + v * kLanes, x[v]);
    } else {
      write_row(to, x, width);
    }
  }

  FASTRBM_INLINE void restore_held(const Seat& seat, uint64_t held, Row& x) {
    if (!held) return;
    const Span given = state(seat.origin);
    for (int v = 0; v < kVectors; ++v) x[v] = lanes_at(held, v) ? given[v] : x[v];
  }

  FASTRBM_INLINE void emit(const Sinks& sinks, const Seat& seat, const Row& x, Span scale) const {
    if (sinks.output) output(seat.row, x);
    if (!sinks.values) return;
    float* to = sinks.values + seat.replica * kTile;
    for (int v = 0; v < kVectors; ++v) write(to + v * kLanes, x[v] * scale[v]);
  }

  // The sum of the neighbours' inflows, before this layer's own scale.
  template <int Vectors>
  FASTRBM_INLINE void gather(const Inflow* inflows, int count, const Seat& seat,
                             Floats (&field)[Vectors]) const {
    FASTRBM_UNROLL
    for (int v = 0; v < Vectors; ++v) field[v] = Floats{};
    for (const Inflow* in = inflows; in < inflows + count; ++in) {
      const Span sums{static_cast<const float*>(in->sums) + seat.replica * kTile};
      const Span quantum{in->quantum};
      if (!in->quantum) {
        FASTRBM_UNROLL
        for (int v = 0; v < Vectors; ++v) field[v] += sums[v];
        continue;
      }
      const Floats scale =
          splat(in->row_scale.data ? *in->row_scale.row(patch_.first_row + seat.row) : 1.0f);
      FASTRBM_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        const Words origin = in->origin ? read<Words>(in->origin + v * kLanes) : Words{};
        field[v] = fma(to_floats(Ints(Words(sums[v]) - origin)) * quantum[v], scale, field[v]);
      }
    }
  }

  const Layer& layer;
  const int width;
  const int vectors;     // that hold units
  const uint64_t valid;  // a bit for each unit that exists

 protected:
  const Patch patch_;

 private:
  Reader state_, scale_;
};

// The same with the biases of bits or sites. Real units have a UnitReader.
class DiscreteView : public PatchView {
 public:
  FASTRBM_INLINE explicit DiscreteView(const Patch& patch)
      : PatchView(patch),
        bias_(layer.parameters[0], patch.tile, width, kZeros),
        base_bias_(layer.base[0], patch.tile, width, kZeros) {}

  FASTRBM_INLINE Span bias(int64_t r) { return bias_(patch_.first_row + r); }
  FASTRBM_INLINE Span base_bias(int64_t r) { return base_bias_(patch_.first_row + r); }

 private:
  Reader bias_, base_bias_;
};

// A bit for each unit where test(v) sets its lane, in the first `vectors`.
template <class Test>
FASTRBM_INLINE uint64_t bits_where(Test test, int vectors = kVectors) {
  uint64_t bits = 0;
  FASTRBM_UNROLL
  for (int v = 0; v < kVectors; ++v) {
    if (v == vectors) break;
    bits |= bits_of(test(v)) << (v * kLanes);
  }
  return bits;
}

}  // namespace
}  // namespace fastrbm::cpu::FASTRBM_ISA
