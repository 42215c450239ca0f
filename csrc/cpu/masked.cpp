// Dividing a masked layer's products among threads. Nothing is kept between calls: a task that
// packs weights does so just before it uses them.
#include "cpu/masked.h"

#include <vector>

#include "cpu/buffer.h"

namespace fastrbm::cpu {
namespace {

// Writes the degrees plus `shift`, and returns whether all lie well within 32 bits.
bool narrow(const int64_t* degrees, int64_t count, uint64_t shift, int32_t* keys) {
  uint64_t beyond = 0;
  for (int64_t i = 0; i < count; ++i) {
    beyond |= (uint64_t(degrees[i]) + (1 << 30)) >> 31;
    keys[i] = int32_t(uint64_t(degrees[i]) + shift);
  }
  return !beyond;
}

// The degrees in 32 bits and padded to tiles: output o sees input i where outs[o] >= ins[i].
struct Keys {
  std::vector<int32_t> ins, outs;

  explicit Keys(const MaskedLayer& layer)
      : ins(divide_up(layer.inputs, kTile) * kTile), outs(divide_up(layer.outputs, kTile) * kTile) {
    const int64_t *in = layer.in_degrees, *out = layer.out_degrees;
    if (narrow(in, layer.inputs, layer.strict, ins.data()) &&
        narrow(out, layer.outputs, 0, outs.data()))
      return;
    // Count the inputs that each unit would see.
    std::vector<int64_t> sorted(in, in + layer.inputs);
    std::sort(sorted.begin(), sorted.end());
    const auto count = [&](int64_t degree, bool strict) {
      const auto seen = [&](int64_t other) { return strict ? other < degree : other <= degree; };
      return int32_t(std::partition_point(sorted.begin(), sorted.end(), seen) - sorted.begin());
    };
    for (int64_t i = 0; i < layer.inputs; ++i) ins[i] = count(in[i], false);
    for (int64_t o = 0; o < layer.outputs; ++o) outs[o] = count(out[o], layer.strict);
  }

  // Afterwards input i is seen by output o where ins[i] >= outs[o].
  void reverse() {
    for (int32_t& key : ins) key = -key;
    for (int32_t& key : outs) key = -key;
  }
};

// Blocks are multiples of the rows that the kernel takes at once. The tiles' costs differ, so
// blocks are made smaller until each thread finds two tasks, but not far below `kFewRows`.
constexpr int64_t kRowsAtOnce = 6, kFewRows = 48;
static_assert(kMaskedRows % kRowsAtOnce == 0);

// Packing does not pay for up to this many columns or terms. Dot products need many terms.
constexpr int64_t kFewColumns = 32, kFewTerms = 32, kManyTerms = 256;

enum class Way { kPacked, kDots, kInPlace };

// Dot products add in another order than the rest, so the rows must have no say in choosing them.
Way way_for(const MaskedProduct& whole, int64_t rows, int64_t columns) {
  const bool narrow = columns <= kFewColumns && whole.left.across == 1;
  if (narrow && whole.right.down == 1 && !whole.row_keys && whole.depth >= kManyTerms &&
      whole.depth <= INT32_MAX)
    return Way::kDots;
  const bool fits =
      whole.right.across == 1 && !whole.bias.data && whole.activation == Activation::kNone;
  return fits && (narrow || rows <= kRowsAtOnce || whole.depth <= kFewTerms) ? Way::kInPlace
                                                                             : Way::kPacked;
}

// A product of any size, cut into tasks of a span of columns and a block of rows.
class Tasks {
 public:
  Tasks(const MaskedProduct& whole, int64_t rows, int64_t columns, const Runtime& runtime)
      : whole_(whole), rows_(rows), columns_(columns) {
    if (!whole.out || rows == 0 || columns == 0) return;
    const Way way = way_for(whole, rows, columns);
    const bool packed = way == Way::kPacked;
    const Kernels& kernels = *runtime.kernels;
    kernel_ = packed              ? kernels.masked_product
              : way == Way::kDots ? kernels.masked_dots
                                  : kernels.masked_in_place;
    const int64_t tiles = divide_up(columns, kTile);
    const bool spanning = way == Way::kInPlace && whole.depth <= kTile;
    spans_ = spanning ? divide_up(tiles, kInPlaceTiles) : tiles;
    span_ = divide_up(tiles, spans_) * kTile;
    const int64_t wanted = std::min(divide_up(2 * runtime.workers(), spans_),
                                    divide_up(rows, packed ? kFewRows : kRowsAtOnce));
    const int64_t blocks = std::max(divide_up(rows, kMaskedRows), wanted);
    block_rows_ = divide_up(rows, kRowsAtOnce * blocks) * kRowsAtOnce;
    count = divide_up(rows, block_rows_) * spans_;
    const double overhead = packed ? kReadCost : kReadCost / 8;
    cost = (rows + overhead) * columns * (whole.depth + overhead);
  }

  // Within a block, those come first that see the most if the degrees are sorted.
  void run(int64_t i) const {
    const bool rising = whole_.column_keys[0] < whole_.column_keys[columns_ - 1];
    const int64_t column = (rising ? spans_ - 1 - i % spans_ : i % spans_) * span_;
    const int64_t row = i / spans_ * block_rows_;
    MaskedProduct task = whole_;
    task.left = task.left.from(row, 0);
    task.right = task.right.from(0, column);
    task.bias = task.bias.from(0, column);
    task.rows = int(std::min(block_rows_, rows_ - row));
    task.width = int(std::min(span_, columns_ - column));
    task.column_keys += column;
    if (task.row_keys) task.row_keys += row;
    task.out += row * columns_ + column;
    task.out_stride = columns_;
    kernel_(task);
  }

  int64_t count = 0;
  double cost = 0;

 private:
  MaskedProduct whole_;
  void (*kernel_)(const MaskedProduct&) = nullptr;
  int64_t rows_, columns_, spans_ = 0, span_ = 0, block_rows_ = 0;
};

MaskedProduct product_of(Matrix left, Matrix right, int64_t depth, const int32_t* column_keys,
                         float* out) {
  MaskedProduct product = {};
  product.left = left;
  product.right = right;
  product.depth = depth;
  product.column_keys = column_keys;
  product.out = out;
  return product;
}

}  // namespace

void masked_linear(const MaskedLayer& layer, Matrix bias, float* out, const Runtime& runtime) {
  const Keys keys(layer);
  MaskedProduct product =
      product_of(layer.x, layer.weight.transposed(), layer.inputs, keys.outs.data(), out);
  product.term_keys = keys.ins.data();
  product.bias = bias;
  product.activation = layer.activation;
  const Tasks tasks(product, layer.rows, layer.outputs, runtime);
  runtime.each_polled(tasks.count, tasks.cost, [&](int64_t i) { tasks.run(i); });
}

void masked_linear_gradients(const MaskedLayer& layer, Matrix output, Matrix grad,
                             const MaskedGradients& gradients, const Runtime& runtime) {
  // Rows lie an odd number of cache lines apart, so that a column does not crowd into one set.
  const int64_t tiles = divide_up(layer.outputs, kTile), pitch = tiles * kTile + 16;
  // Without an activation, the gradient may serve as it lies. For one tile a copy never pays.
  const bool as_given = layer.activation == Activation::kNone && grad.across == 1 &&
                        (grad.down % 256 != 0 || layer.inputs <= kTile);
  const bool stored = layer.rows > 0 && (gradients.x || gradients.weight) && !as_given;
  const Buffer<float> buffer = stored ? Buffer<float>(layer.rows * pitch) : Buffer<float>();
  runtime.each(stored || gradients.bias ? tiles : 0, kReadCost * layer.rows * layer.outputs,
               [&](int64_t tile) {
                 const int64_t column = tile * kTile;
                 runtime.kernels->apply_slopes(
                     {grad.from(0, column), output.from(0, column), layer.activation, layer.rows,
                      int(std::min<int64_t>(kTile, layer.outputs - column)), buffer.at(column),
                      pitch, gradients.bias ? gradients.bias + column : nullptr});
               });

  Keys keys(layer);
  keys.reverse();
  const Matrix below = as_given ? grad : Matrix{buffer.at(0), pitch, 1};
  MaskedProduct of_x = product_of(below, layer.weight, layer.outputs, keys.ins.data(), gradients.x);
  MaskedProduct of_weight =
      product_of(below.transposed(), layer.x, layer.rows, keys.ins.data(), gradients.weight);
  of_x.term_keys = of_weight.row_keys = keys.outs.data();
  // The deeper product has the longer tasks, and goes first.
  Tasks first(of_x, layer.rows, layer.inputs, runtime);
  Tasks second(of_weight, layer.outputs, layer.inputs, runtime);
  if (layer.rows > layer.outputs) std::swap(first, second);
  runtime.each_polled(first.count + second.count, first.cost + second.cost, [&](int64_t i) {
    i < first.count ? first.run(i) : second.run(i - first.count);
  });
}

void multiply(Matrix left, Matrix right, ProductShape shape, float* out, const Runtime& runtime) {
  const std::vector<int32_t> keys(divide_up(shape.columns, kTile) * kTile);
  const Tasks tasks(product_of(left, right, shape.depth, keys.data(), out), shape.rows,
                    shape.columns, runtime);
  runtime.each_polled(tasks.count, tasks.cost, [&](int64_t i) { tasks.run(i); });
}

}  // namespace fastrbm::cpu
