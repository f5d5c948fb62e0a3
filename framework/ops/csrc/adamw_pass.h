// One pass of AdamW over whole vectors. adamw.cpp includes this once per instruction set, inside a namespace
// that supplies the vector type, its loads and stores, and TARGET.
//
// Every operation is correctly rounded and none is fused, so all instruction sets give the same bits, and copies of a
// tied weight on unlike machines stay equal.

template <bool Split, Writes writes>
TARGET void pass(const Buffers b, const Coefficients k, int64_t begin, int64_t end) {
  for (int64_t i = begin; i < end; i += kWidth) {
    if constexpr (kWidth > 1) {
      // Copies to the GPU lengthen each wait for memory, and the core's own prefetcher does not run far enough ahead.
      constexpr int64_t kAhead = 512, size = Split ? 2 : 4;
      __builtin_prefetch(b.mean + i + kAhead);
      __builtin_prefetch(b.square + i + kAhead);
      __builtin_prefetch(static_cast<const char*>(b.gradient) + (i + kAhead) * size);
      if constexpr (writes != Writes::kMoments) {
        __builtin_prefetch(static_cast<char*>(b.weight) + (i + kAhead) * size);
        if constexpr (Split) __builtin_prefetch(b.remainder + i + kAhead);
      }
    }
    Vector gradient = Split ? load_bf16(static_cast<const uint16_t*>(b.gradient) + i) : load(static_cast<const float*>(b.gradient) + i);
    gradient = gradient * k.clip;
    Vector mean = load(b.mean + i) * k.beta1 + gradient * k.rest1;
    Vector square = load(b.square + i) * k.beta2 + gradient * gradient * k.rest2;
    if constexpr (writes != Writes::kWeights) {
      store(b.mean + i, mean);
      store(b.square + i, square);
    }
    if constexpr (writes == Writes::kMoments) continue;
    Vector weight = Split ? load_split(static_cast<uint16_t*>(b.weight) + i, b.remainder + i) : load(static_cast<float*>(b.weight) + i);
    weight = weight * k.keep - mean * k.step / (root(square) * k.unbias + k.eps);
    if constexpr (Split) {
      store_split(static_cast<uint16_t*>(b.weight) + i, b.remainder + i, weight);
    } else {
      store(static_cast<float*>(b.weight) + i, weight);
    }
  }
}

template <bool Split>
constexpr Passes passes{pass<Split, Writes::kAll>, pass<Split, Writes::kWeights>, pass<Split, Writes::kMoments>};

constexpr Kernel kernel{kWidth, passes<false>, passes<true>, compact_kernel};
