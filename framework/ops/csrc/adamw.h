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

// In the order of Coefficients in arithmetic.py, which says what each is.
struct Coefficients {
  float clip, beta1, rest1, beta2, rest2, keep, step, unbias, eps;
};

// Those that this CPU has, fastest first.
std::vector<std::string> instruction_sets();

void adamw(Buffers buffers, Coefficients k, int64_t count, int64_t threads, std::string_view instruction_set);

}  // namespace headrace
