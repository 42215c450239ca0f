// The random numbers: the cipher, and which of its words each unit gets.
#pragma once

#include "calls.h"
#include "oracle.h"
#include "report.h"

namespace check {

inline void philox_gives_the_known_answers(Report& report, const cpu::Runtime&) {
  // The philox4x32 10 lines of Random123's kat_vectors.
  const struct {
    oracle::Counter counter;
    uint64_t seed;
    oracle::Counter answer;
  } vectors[] = {
      {{0, 0, 0, 0}, 0, {0x6627e8d5, 0xe169c58d, 0xbc57ac4c, 0x9b00dbd8}},
      {{~0u, ~0u, ~0u, ~0u}, ~uint64_t(0), {0x408f276d, 0x41c83b0e, 0xa20bc7c6, 0x6d5451fd}},
      {{0x243f6a88, 0x85a308d3, 0x13198a2e, 0x03707344},
       0x299f31d0'a4093822,
       {0xd16cfe09, 0x94fdcceb, 0x5001e420, 0x24126ea1}},
  };
  for (const auto& [counter, seed, answer] : vectors) {
    report.expect(oracle::philox(counter, seed) == answer, "the oracle misses %08x", answer[0]);
    uint64_t words[1][4] = {{counter[0], counter[1], counter[2], counter[3]}};
    fastrbm::philox(words, seed, [](uint64_t a, uint32_t b) { return (a & 0xFFFFFFFFu) * b; });
    for (int i = 0; i < 4; ++i) {
      report.expect(uint32_t(words[0][i]) == answer[i], "%08x, not %08x", uint32_t(words[0][i]),
                    answer[i]);
    }
  }
}

// Uncoupled standard normal units return the noise itself.
inline void noise_follows_the_counter_layout(Report& report, const cpu::Runtime& runtime) {
  Model model = make_model({"GGG", {130, 65, 200}, 1, 5});
  for (Layer& layer : model.layers) {
    layer.parameters[0] = {{1, 1, 1}, Layout::kScalar, [] { return 0; }};
    layer.parameters[1] = {{1, 1, 1}, Layout::kScalar, [] { return 1; }};
  }
  for (Array<float>& weight : model.weights) {
    weight = {{1, weight.shape[1], weight.shape[2]}, Layout::kDense, [] { return 0; }};
  }
  // The position carries into its high word in the second, and wraps in the third.
  for (const Key key : {Key{0, 0}, Key{0x299f31d0'a4093822, 0xFFFFFFFF}, Key{~0ull, ~0ull}}) {
    for (const int steps : {1, 3}) {
      const Result result = call(Op::kGibbs, model, runtime, key, std::vector<float>(steps + 1));
      for (size_t l = 0; l < model.layers.size(); ++l) {
        const long units = model.layers[l].units;
        for (long i = 0; i < model.rows() * units; ++i) {
          const double wanted =
              oracle::Noise(key.seed, key.offset, steps - 1, l, i / units, i % units).normal();
          // Four ulps at the largest radius.
          report.expect(std::abs(result.layers[l][i] - wanted) < 2e-6,
                        "layer %zu, row %ld, unit %ld is %.8g, not %.8g", l, i / units, i % units,
                        result.layers[l][i], wanted);
        }
      }
    }
  }
}

}  // namespace check
