// AdamW over smaller state, a block at a time. compact.py says how that is stored, and does the same in torch ops.
// adamw.cpp includes this once per instruction set. The loops are plain, for the compiler to vectorise.

template <Weights W, bool EightBit>
TARGET void compact_pass(const CompactBuffers b, const Coefficients k, int64_t begin, int64_t end) {
  for (int64_t at = begin; at < end; at += kBlock) {
    alignas(64) float weight[kBlock], gradient[kBlock], mean[kBlock], square[kBlock];
    alignas(64) uint32_t noise[kBlock];
    auto* __restrict high = static_cast<uint16_t*>(b.weight) + at;
    auto* __restrict mean_codes = static_cast<int8_t*>(b.mean) + at;
    auto* __restrict square_codes = static_cast<uint8_t*>(b.square) + at;
    for (int i = 0; i < kBlock; ++i) noise[i] = mixed(b.noise + static_cast<uint32_t>(at) + i);
    for (int i = 0; i < kBlock; ++i) {
      if constexpr (W == Weights::kWhole) {
        weight[i] = static_cast<float*>(b.weight)[at + i];
        gradient[i] = static_cast<const float*>(b.gradient)[at + i];
      } else {
        uint32_t bits = uint32_t{high[i]} << 16;
        if constexpr (W == Weights::kSplit) bits += static_cast<uint32_t>(int32_t{b.remainder[at + i]});
        weight[i] = as_float(bits);
        gradient[i] = as_float(uint32_t{static_cast<const uint16_t*>(b.gradient)[at + i]} << 16);
      }
    }
    if constexpr (EightBit) {
      const int32_t mean_floor = b.scales[at / kBlock * 2] - 127, square_floor = b.scales[at / kBlock * 2 + 1] - 255;
      for (int i = 0; i < kBlock; ++i) {
        const int32_t code = mean_codes[i], size = code < 0 ? -code : code, level = square_codes[i] + square_floor;
        mean[i] = as_float((static_cast<uint32_t>(size ? size + mean_floor : 0) << kDropped) | (code & 0x80000000u));
        square[i] = as_float(static_cast<uint32_t>(level < 0 ? 0 : level) << kDropped);
      }
    } else {
      for (int i = 0; i < kBlock; ++i) mean[i] = static_cast<float*>(b.mean)[at + i];
      for (int i = 0; i < kBlock; ++i) square[i] = static_cast<float*>(b.square)[at + i];
    }
    for (int i = 0; i < kBlock; ++i) {
      const float clipped = gradient[i] * k.clip;
      mean[i] = mean[i] * k.beta1 + clipped * k.rest1;
      square[i] = square[i] * k.beta2 + clipped * clipped * k.rest2;
      weight[i] = weight[i] * k.keep - mean[i] * k.step / (__builtin_sqrtf(square[i]) * k.unbias + k.eps);
    }
    if constexpr (W == Weights::kWhole) {
      for (int i = 0; i < kBlock; ++i) static_cast<float*>(b.weight)[at + i] = weight[i];
    } else if constexpr (W == Weights::kSplit) {
      for (int i = 0; i < kBlock; ++i) high[i] = static_cast<uint16_t>((as_bits(weight[i]) + 0x8000) >> 16);
      for (int i = 0; i < kBlock; ++i) b.remainder[at + i] = static_cast<int16_t>(as_bits(weight[i]));
    } else {
      for (int i = 0; i < kBlock; ++i) high[i] = static_cast<uint16_t>((as_bits(weight[i]) + (noise[i] & 0xFFFF)) >> 16);
    }
    if constexpr (EightBit) {
      alignas(64) int32_t first[kBlock], second[kBlock];
      int32_t mean_top = 0, square_top = 0;
      for (int i = 0; i < kBlock; ++i) {
        first[i] = ((as_bits(mean[i]) & 0x7FFFFFFF) + (noise[i] >> 16 << (kDropped - 16))) >> kDropped;
        second[i] = (as_bits(square[i]) + (mixed(noise[i]) >> (32 - kDropped))) >> kDropped;
        mean_top = first[i] > mean_top ? first[i] : mean_top;
        square_top = second[i] > square_top ? second[i] : square_top;
      }
      for (int i = 0; i < kBlock; ++i) {
        const int32_t size = first[i] - mean_top + 127, kept = size < 0 ? 0 : size, level = second[i] - square_top + 255;
        mean_codes[i] = static_cast<int8_t>(static_cast<int32_t>(as_bits(mean[i])) < 0 ? -kept : kept);
        square_codes[i] = static_cast<uint8_t>(level < 0 ? 0 : level);
      }
      b.scales[at / kBlock * 2] = static_cast<int16_t>(mean_top);
      b.scales[at / kBlock * 2 + 1] = static_cast<int16_t>(square_top);
    } else {
      for (int i = 0; i < kBlock; ++i) static_cast<float*>(b.mean)[at + i] = mean[i];
      for (int i = 0; i < kBlock; ++i) static_cast<float*>(b.square)[at + i] = square[i];
    }
  }
}

inline CompactPass compact_kernel(Weights weights, bool eight_bit) {
  if (weights == Weights::kStochastic) {
    return eight_bit ? compact_pass<Weights::kStochastic, true> : compact_pass<Weights::kStochastic, false>;
  }
  return weights == Weights::kSplit ? compact_pass<Weights::kSplit, true> : compact_pass<Weights::kWhole, true>;
}
