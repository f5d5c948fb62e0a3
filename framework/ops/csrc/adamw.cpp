// Threaded AdamW that reads and writes each byte of state once.
// A weight is an fp32, or is split into a bf16 and a signed 16-bit remainder that add up to one.
// An fp16 weight is a rounded copy of an fp32.
#include "adamw.h"

#include <c10/util/Half.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <bit>
#include <cmath>
#include <stdexcept>
#include <thread>

#if defined(__x86_64__)
#include <immintrin.h>
#endif

namespace headrace {
namespace {

using Pass = void (*)(Buffers, Coefficients, int64_t, int64_t);
using Passes = std::array<Pass, 3>;  // by Writes

using CompactPass = void (*)(CompactBuffers, Coefficients, int64_t, int64_t);

struct Kernel {
  int64_t width;
  Passes whole, split;
  CompactPass (*compact)(Weights, bool);
};

constexpr int kDropped = 20;
#define INLINE inline __attribute__((always_inline))
INLINE float as_float(uint32_t bits) { return __builtin_bit_cast(float, bits); }
INLINE uint32_t as_bits(float value) { return __builtin_bit_cast(uint32_t, value); }
INLINE uint32_t mixed(uint32_t x) {
  x = (x ^ x >> 16) * 0x85EBCA6Bu;
  x = (x ^ x >> 13) * 0xC2B2AE35u;
  return x ^ x >> 16;
}

namespace portable {
#define TARGET
using Vector = float;
constexpr int64_t kWidth = 1;
inline Vector load(const float* p) { return *p; }
inline void store(float* p, Vector x) { *p = x; }
inline Vector root(Vector x) { return std::sqrt(x); }
inline Vector load_bf16(const uint16_t* p) { return std::bit_cast<float>(uint32_t{*p} << 16); }
inline Vector load_split(const uint16_t* high, const int16_t* low) {
  return std::bit_cast<float>((uint32_t{*high} << 16) + static_cast<uint32_t>(int32_t{*low}));
}
inline void store_split(uint16_t* high, int16_t* low, Vector x) {
  auto bits = std::bit_cast<uint32_t>(x);
  *high = static_cast<uint16_t>((bits + 0x8000) >> 16);
  *low = static_cast<int16_t>(bits);
}
#include "compact_pass.h"
#include "adamw_pass.h"
#undef TARGET
}  // namespace portable

#if defined(__x86_64__)
namespace avx2 {
#define TARGET __attribute__((target("avx2")))
using Vector = __m256;
constexpr int64_t kWidth = 8;
TARGET inline Vector load(const float* p) { return _mm256_loadu_ps(p); }
TARGET inline void store(float* p, Vector x) { _mm256_storeu_ps(p, x); }
TARGET inline Vector root(Vector x) { return _mm256_sqrt_ps(x); }
TARGET inline __m256i widen(const void* p) { return _mm256_cvtepi16_epi32(_mm_loadu_si128(static_cast<const __m128i*>(p))); }
TARGET inline void store_top_halves(void* p, __m256i x) {
  x = _mm256_srai_epi32(x, 16);  // in range, so the saturating pack is exact
  _mm_storeu_si128(static_cast<__m128i*>(p), _mm_packs_epi32(_mm256_castsi256_si128(x), _mm256_extracti128_si256(x, 1)));
}
TARGET inline Vector load_bf16(const uint16_t* p) { return _mm256_castsi256_ps(_mm256_slli_epi32(widen(p), 16)); }
TARGET inline Vector load_split(const uint16_t* high, const int16_t* low) {
  return _mm256_castsi256_ps(_mm256_add_epi32(_mm256_slli_epi32(widen(high), 16), widen(low)));
}
TARGET inline void store_split(uint16_t* high, int16_t* low, Vector x) {
  __m256i bits = _mm256_castps_si256(x);
  store_top_halves(high, _mm256_add_epi32(bits, _mm256_set1_epi32(0x8000)));
  store_top_halves(low, _mm256_slli_epi32(bits, 16));
}
#include "compact_pass.h"
#include "adamw_pass.h"
#undef TARGET
}  // namespace avx2

namespace avx512 {
#define TARGET __attribute__((target("avx512f")))
using Vector = __m512;
constexpr int64_t kWidth = 16;
TARGET inline Vector load(const float* p) { return _mm512_loadu_ps(p); }
TARGET inline void store(float* p, Vector x) { _mm512_storeu_ps(p, x); }
TARGET inline Vector root(Vector x) { return _mm512_sqrt_ps(x); }
TARGET inline __m512i widen(const void* p) { return _mm512_cvtepi16_epi32(_mm256_loadu_si256(static_cast<const __m256i*>(p))); }
TARGET inline void store_bottom_halves(void* p, __m512i x) { _mm256_storeu_si256(static_cast<__m256i*>(p), _mm512_cvtepi32_epi16(x)); }
TARGET inline Vector load_bf16(const uint16_t* p) { return _mm512_castsi512_ps(_mm512_slli_epi32(widen(p), 16)); }
TARGET inline Vector load_split(const uint16_t* high, const int16_t* low) {
  return _mm512_castsi512_ps(_mm512_add_epi32(_mm512_slli_epi32(widen(high), 16), widen(low)));
}
TARGET inline void store_split(uint16_t* high, int16_t* low, Vector x) {
  __m512i bits = _mm512_castps_si512(x);
  store_bottom_halves(high, _mm512_srli_epi32(_mm512_add_epi32(bits, _mm512_set1_epi32(0x8000)), 16));
  store_bottom_halves(low, bits);
}
#include "compact_pass.h"
#include "adamw_pass.h"
#undef TARGET
}  // namespace avx512

// The moments of rarely used embedding rows decay into denormals, on which x86 cores are many times slower.
struct FlushDenormals {
  unsigned saved = _mm_getcsr();
  FlushDenormals() { _mm_setcsr(saved | _MM_FLUSH_ZERO_ON | _MM_DENORMALS_ZERO_ON); }
  ~FlushDenormals() { _mm_setcsr(saved); }
};
#else
struct FlushDenormals {};
#endif

std::vector<std::pair<std::string, Kernel>> kernels() {
  std::vector<std::pair<std::string, Kernel>> found;
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx512f")) found.emplace_back("avx512", avx512::kernel);
  if (__builtin_cpu_supports("avx2")) found.emplace_back("avx2", avx2::kernel);
#endif
  found.emplace_back("portable", portable::kernel);
  return found;
}

Kernel kernel_named(std::string_view name) {
  for (const auto& [known, kernel] : kernels()) {
    if (known == name) return kernel;
  }
  throw std::invalid_argument("this CPU has no AdamW kernel named " + std::string(name));
}

// Both conversions are exact or round to even, so F16C gives the bits of the portable code.
#if defined(__x86_64__)
__attribute__((target("avx2,f16c"))) int64_t from_half_f16c(const uint16_t* from, float* to, int64_t count) {
  int64_t i = 0;
  for (; i + 8 <= count; i += 8) {
    _mm256_storeu_ps(to + i, _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from + i))));
  }
  return i;
}

__attribute__((target("avx2,f16c"))) int64_t to_half_f16c(const float* from, uint16_t* to, int64_t count) {
  int64_t i = 0;
  for (; i + 8 <= count; i += 8) {
    _mm_storeu_si128(reinterpret_cast<__m128i*>(to + i), _mm256_cvtps_ph(_mm256_loadu_ps(from + i), _MM_FROUND_TO_NEAREST_INT));
  }
  return i;
}
#else
int64_t from_half_f16c(const uint16_t*, float*, int64_t) { return 0; }
int64_t to_half_f16c(const float*, uint16_t*, int64_t) { return 0; }
#endif

void from_half(const uint16_t* from, float* to, int64_t count, bool f16c) {
  for (int64_t i = f16c ? from_half_f16c(from, to, count) : 0; i < count; ++i) to[i] = c10::Half(from[i], c10::Half::from_bits());
}

void to_half(const float* from, uint16_t* to, int64_t count, bool f16c) {
  for (int64_t i = f16c ? to_half_f16c(from, to, count) : 0; i < count; ++i) to[i] = c10::Half(from[i]).x;
}

// Threads claim chunks as they go, so a core that is busy with other work holds up only one.
constexpr int64_t kChunk = 1 << 17;

template <typename Work>
void in_chunks(int64_t count, int64_t threads, Work on_chunk) {
  std::atomic<int64_t> next{0};
  auto work = [&] {
    [[maybe_unused]] FlushDenormals guard;
    for (int64_t begin; (begin = next.fetch_add(kChunk)) < count;) on_chunk(begin, std::min(begin + kChunk, count));
  };
  // Threads of our own, since torchrun holds OpenMP to one. Starting them is cheap beside a layer's update.
  std::vector<std::thread> helpers;
  try {
    for (int64_t i = 1; i < std::min(threads, count / kChunk); ++i) helpers.emplace_back(work);
  } catch (const std::system_error&) {
    // At the system's thread limit, those that did start share the work.
  }
  work();
  for (auto& helper : helpers) helper.join();
}

}  // namespace

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (const auto& entry : kernels()) names.push_back(entry.first);
  return names;
}

void adamw(Buffers buffers, Coefficients k, int64_t count, int64_t threads, std::string_view instruction_set, Writes writes) {
  const Kernel kernel = kernel_named(instruction_set);
  const Pass body = (buffers.remainder ? kernel.split : kernel.whole)[static_cast<int>(writes)];
  const Pass tail = (buffers.remainder ? portable::kernel.split : portable::kernel.whole)[static_cast<int>(writes)];
  in_chunks(count, threads, [&](int64_t begin, int64_t end) {
    const int64_t vectors_end = end - (end - begin) % kernel.width;
    body(buffers, k, begin, vectors_end);
    tail(buffers, k, vectors_end, end);
  });
}

void compact_adamw(CompactBuffers buffers, Coefficients k, int64_t count, int64_t threads, std::string_view instruction_set) {
  const CompactPass pass = kernel_named(instruction_set).compact(buffers.weights, buffers.scales != nullptr);
  in_chunks(count, threads, [&](int64_t begin, int64_t end) { pass(buffers, k, begin, end); });
}

void half_adamw(HalfBuffers b, Coefficients k, int64_t count, int64_t threads, std::string_view instruction_set) {
  const Kernel kernel = kernel_named(instruction_set);
  const bool f16c = kernel.width > 1;  // F16C is older than AVX2
  in_chunks(count, threads, [&](int64_t begin, int64_t end) {
    // The fp32 passes do the work, on pieces that stay in the first cache between the two conversions.
    constexpr int64_t kPiece = 512;
    alignas(64) float gradient[kPiece];
    for (int64_t at = begin; at < end; at += kPiece) {
      const int64_t size = std::min(kPiece, end - at), vectors = size - size % kernel.width;
      from_half(b.gradient + at, gradient, size, f16c);
      if (b.scales) {
        const CompactBuffers piece{Weights::kWhole, b.master + at, nullptr, static_cast<int8_t*>(b.mean) + at,
                                   static_cast<uint8_t*>(b.square) + at, gradient, b.scales + at / kBlock * 2,
                                   b.noise + static_cast<uint32_t>(at)};
        kernel.compact(Weights::kWhole, true)(piece, k, 0, size);
      } else {
        const Buffers piece{b.master + at, nullptr, static_cast<float*>(b.mean) + at, static_cast<float*>(b.square) + at, gradient};
        constexpr int all = static_cast<int>(Writes::kAll);
        kernel.whole[all](piece, k, 0, vectors);
        portable::kernel.whole[all](piece, k, vectors, size);
      }
      to_half(b.master + at, b.weight + at, size, f16c);
    }
  });
}

}  // namespace headrace
