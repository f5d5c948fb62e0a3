#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace headrace {

// With a remainder, weight and gradient are bf16; without, fp32.
struct Buffers {
  void* weight;
  int16_t* remainder;
  float* mean;
  float* square;
  const void* gradient;
};

// fp32, a bf16 with a remainder, or a bf16 alone.
enum class Weights { kWhole, kSplit, kStochastic };
constexpr int kBlock = 64;

// With scales, two for each block, the moments are bytes; without, fp32.
struct CompactBuffers {
  Weights weights;
  void* weight;
  int16_t* remainder;
  void* mean;
  void* square;
  const void* gradient;
  int16_t* scales;
  uint32_t noise;  // what the first element's random bits are hashed from
};

// In the order of Coefficients in arithmetic.py, which says what each is.
struct Coefficients {
  float clip, beta1, rest1, beta2, rest2, keep, step, unbias, eps;
};

// What a pass writes. kWeights and then kMoments, with the same gradient, give the bits of kAll.
enum class Writes { kAll, kWeights, kMoments };

// Those that this CPU has, fastest first.
std::vector<std::string> instruction_sets();

void adamw(Buffers buffers, Coefficients k, int64_t count, int64_t threads, std::string_view instruction_set, Writes writes);

// The count is a multiple of kBlock.
void compact_adamw(CompactBuffers buffers, Coefficients k, int64_t count, int64_t threads, std::string_view instruction_set);

// An fp16 weight and its gradient, beside an fp32 master weight. With scales, as in CompactBuffers.
struct HalfBuffers {
  uint16_t* weight;
  float* master;
  void* mean;
  void* square;
  const uint16_t* gradient;
  int16_t* scales;
  uint32_t noise;
};

// Updates the master as an fp32 weight, and rounds it into the fp16 one.
void half_adamw(HalfBuffers buffers, Coefficients k, int64_t count, int64_t threads, std::string_view instruction_set);

}  // namespace headrace
