// Models with their starting states, and seeded ways to make them.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <string>
#include <vector>

#include "array.h"

namespace check {

// A kind's parameters are its locations or biases, and then as many variances or precisions.
struct UnitKind {
  char letter;
  int number;  // the engine's
  int parameters;
  int sides;  // how many half-Gaussians a rectified unit has

  bool is_real() const { return letter != 'B'; }
};

inline UnitKind kind_of(char letter) {
  const UnitKind kinds[] = {{'B', 0, 1, 0}, {'G', 1, 2, 0}, {'D', 4, 4, 2}, {'R', 5, 2, 1}};
  return *std::find_if(kinds, std::end(kinds), [&](auto& kind) { return kind.letter == letter; });
}

struct Layer {
  UnitKind kind;
  int64_t units;
  Array<float> state, scale;
  std::vector<Array<float>> parameters, base;
  Array<uint8_t> clamp;
};

struct Model {
  int64_t outer, inner;
  std::vector<Layer> layers;
  std::vector<Array<float>> weights;  // at(lower unit, upper unit)

  int64_t rows() const { return outer * inner; }
};

// Knuth's MMIX generator. The standard distributions differ between libraries.
class Random {
 public:
  explicit Random(uint64_t seed) : state_(seed * 0x9E3779B97F4A7C15u) {}

  double uniform(double low = 0, double high = 1) {
    state_ = state_ * 6364136223846793005u + 1442695040888963407u;
    return low + (high - low) * double(state_ >> 11) * 0x1p-53;
  }
  bool chance(double probability) { return uniform() < probability; }
  int below(int count) { return int(uniform(0, count)); }

 private:
  uint64_t state_;
};

enum Feature : unsigned {
  kScaled = 1,
  kClamped = 2,
  kFractional = 4,  // Bernoulli layers start from probabilities
  kAwkward = 8,     // each operand has a layout picked at random
  kStrong = 16,     // weights so large that the integer grid is too coarse for them
};

struct Recipe {
  std::string kinds;  // a letter for each layer
  std::vector<int64_t> units;
  int64_t outer, inner;
  unsigned features = 0;
  uint64_t seed = 1;

  std::string name() const {
    char text[100];
    std::string name = kinds;
    for (const long count : units)
      name.append(text, std::snprintf(text, sizeof text, " %ld", count));
    std::snprintf(text, sizeof text, ", batch %ld x %ld, features %u, seed %lu", long(outer),
                  long(inner), features, (unsigned long)seed);
    return name + text;
  }
};

inline Layer make_layer(const Recipe& recipe, size_t index, Random& random) {
  Layer layer = {};
  layer.kind = kind_of(recipe.kinds[index]);
  layer.units = recipe.units[index];
  const Shape shape = {recipe.outer, recipe.inner, layer.units};
  const auto layout = [&](Layout plain, int choices) {
    return recipe.features & kAwkward ? Layout(random.below(choices)) : plain;
  };
  const auto parameter = [&](double low, double high) {
    return Array<float>(shape, layout(Layout::kShared, 8),
                        [&] { return random.uniform(low, high); });
  };
  for (int k = 0; k < layer.kind.parameters; ++k) {
    const bool positive = 2 * k >= layer.kind.parameters;
    layer.parameters.push_back(positive ? parameter(0.5, 1.2) : parameter(-1, 1));
    layer.base.push_back(positive ? parameter(1, 1.5) : parameter(-0.5, 0.5));
  }
  if (recipe.features & kScaled) layer.scale = parameter(0.6, 1.3);
  if (recipe.features & kClamped) {
    layer.clamp = {shape, layout(Layout::kDense, 8), [&] { return random.chance(0.3); }};
  }
  layer.state = {shape, layout(Layout::kDense, 6), [&] {
                   if (layer.kind.is_real())
                     return random.uniform(layer.kind.sides == 1 ? 0 : -2, 2);
                   return recipe.features & kFractional ? random.uniform() : random.chance(0.5);
                 }};
  return layer;
}

inline Model make_model(const Recipe& recipe) {
  Random random(recipe.seed);
  Model model = {recipe.outer, recipe.inner, {}, {}};
  for (size_t l = 0; l < recipe.units.size(); ++l) {
    model.layers.push_back(make_layer(recipe, l, random));
    if (l == 0) continue;
    const Shape shape = {1, recipe.units[l - 1], recipe.units[l]};
    const double size =
        (recipe.features & kStrong ? 3000 : 2) / std::sqrt(shape.inner + shape.units);
    const Layout layout = recipe.features & kAwkward ? Layout(random.below(3)) : Layout::kDense;
    model.weights.emplace_back(shape, layout, [&] { return random.uniform(-size, size); });
  }
  return model;
}

// Sizes on both sides of every vector and tile boundary, crossed with every feature and layout.
inline std::vector<Recipe> ragged_recipes() {
  const int64_t sizes[] = {1, 2, 7, 17, 33, 63, 64, 65, 128, 130};
  const int64_t batches[][2] = {{1, 1}, {1, 2}, {3, 1}, {2, 3}, {1, 7}, {3, 3}};
  const char* stacks[] = {"BB", "GB", "BG", "BB", "GG", "BBB", "BBBB", "GBBB", "BGBG"};
  Random random(0);
  std::vector<Recipe> recipes = {
      {"BB", {1, 1}, 1, 1},
      {"BB", {130, 65}, 1, 67},
      {"BB", {3, 5}, 5, 221, kAwkward | kClamped | kScaled},  // more rows than a block holds
      {"BB", {130, 63}, 1, 9, kStrong},
      // Few rows of these read the weights in place, in bands of every height.
      {"BB", {131, 127}, 1, 1},
      {"BB", {2347, 7}, 1, 13},
      {"GB", {67, 261}, 2, 5, kScaled | kClamped},
      {"BGB", {129, 130, 17}, 1, 2, kFractional},
      {"BB", {193, 97}, 3, 1, kAwkward | kClamped, 2},
  };
  const auto add = [&](const char* kinds, unsigned i) {
    const int64_t* batch = batches[random.below(6)];
    Recipe recipe = {kinds, {}, batch[0], batch[1], i % 16, i};
    while (recipe.units.size() < recipe.kinds.size())
      recipe.units.push_back(sizes[random.below(10)]);
    recipes.push_back(recipe);
  };
  for (unsigned i = 0; i < 9 * 16; ++i) add(stacks[i % 9], i);
  // Rectified units in either parity, under every set of features.
  const char* rectified[] = {"BD", "RR", "DD", "GDB", "DBRB"};
  for (unsigned i = 0; i < 2 * 16; ++i) add(rectified[i % 5], i);
  recipes.push_back({"BD", {130, 63}, 1, 9, kStrong});
  recipes.push_back({"BR", {130, 63}, 1, 9, kStrong});
  recipes.push_back({"DB", {67, 261}, 2, 3, kStrong});
  return recipes;
}

// Every stack and every set of features still comes up, as 7 shares no factor with 5, 9 or 16.
inline std::vector<Recipe> some_ragged_recipes() {
  const std::vector<Recipe> all = ragged_recipes();
  std::vector<Recipe> recipes;
  for (size_t i = 0; i < all.size(); i += 7) recipes.push_back(all[i]);
  return recipes;
}

}  // namespace check
