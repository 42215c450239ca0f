// Dividing a masked layer's products among threads. Nothing is kept between calls: each task packs
// the weights that it needs just before it uses them.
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

// A product of any size, cut into tasks of one tile of columns and a block of rows.
class Tasks {
 public:
  Tasks(const MaskedProduct& whole, int64_t rows, int64_t columns, const Runtime& runtime)
      : whole_(whole), rows_(rows), columns_(columns), tiles_(divide_up(columns, kTile)) {
    if (!whole.out || rows == 0 || columns == 0) return;
    const int64_t wanted =
        std::min(divide_up(2 * runtime.workers(), tiles_), divide_up(rows, kFewRows));
    const int64_t blocks = std::max(divide_up(rows, kMaskedRows), wanted);
    block_rows_ = divide_up(rows, kRowsAtOnce * blocks) * kRowsAtOnce;
    count = divide_up(rows, block_rows_) * tiles_;
    cost = (rows + kReadCost) * columns * (whole.depth + kReadCost);
  }

  // Within a block, those come first that see the most if the degrees are sorted.
  MaskedProduct operator[](int64_t i) const {
    const bool rising = whole_.column_keys[0] < whole_.column_keys[columns_ - 1];
    const int64_t column = (rising ? tiles_ - 1 - i % tiles_ : i % tiles_) * kTile;
    const int64_t row = i / tiles_ * block_rows_;
    MaskedProduct task = whole_;
    task.left = task.left.from(row, 0);
    task.right = task.right.from(0, column);
    task.bias = task.bias.from(0, column);
    task.rows = int(std::min(block_rows_, rows_ - row));
    task.width = int(std::min<int64_t>(kTile, columns_ - column));
    task.column_keys += column;
    if (task.row_keys) task.row_keys += row;
    task.out += row * columns_ + column;
    task.out_stride = columns_;
    return task;
  }

  int64_t count = 0;
  double cost = 0;

 private:
  MaskedProduct whole_;
  int64_t rows_, columns_, tiles_, block_rows_ = 0;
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
  runtime.share(tasks.count, tasks.cost,
                [&](int64_t i, int64_t) { runtime.kernels->masked_product(tasks[i]); });
}

void masked_linear_gradients(const MaskedLayer& layer, Matrix output, Matrix grad,
                             const MaskedGradients& gradients, const Runtime& runtime) {
  // Rows lie an odd number of cache lines apart, so that a column does not crowd into one set.
  const int64_t tiles = divide_up(layer.outputs, kTile), pitch = tiles * kTile + 16;
  // Without an activation, the gradient may serve as it lies.
  const bool as_given =
      layer.activation == Activation::kNone && grad.across == 1 && grad.down % 256 != 0;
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
  runtime.share(first.count + second.count, first.cost + second.cost, [&](int64_t i, int64_t) {
    runtime.kernels->masked_product(i < first.count ? first[i] : second[i - first.count]);
  });
}

void multiply(Matrix left, Matrix right, ProductShape shape, float* out, const Runtime& runtime) {
  const std::vector<int32_t> keys(divide_up(shape.columns, kTile) * kTile);
  const Tasks tasks(product_of(left, right, shape.depth, keys.data(), out), shape.rows,
                    shape.columns, runtime);
  runtime.share(tasks.count, tasks.cost,
                [&](int64_t i, int64_t) { runtime.kernels->masked_product(tasks[i]); });
}

}  // namespace fastrbm::cpu
