// Checks tensors and hands them to the AdamW kernels. The dispatcher releases the GIL around the call.
#include <ATen/core/Tensor.h>
#include <torch/library.h>

#include "adamw.h"

namespace {

using at::Tensor;

void* flat(const Tensor& tensor, const char* name, c10::ScalarType dtype, int64_t count) {
  TORCH_CHECK(tensor.is_cpu() && tensor.is_contiguous() && tensor.scalar_type() == dtype && tensor.numel() == count,
              "adamw_: ", name, " must be a contiguous CPU tensor of ", count, " ", dtype);
  return tensor.data_ptr();
}

headrace::Coefficients unpacked(c10::ArrayRef<double> coefficients) {
  TORCH_CHECK(coefficients.size() == 9, "adamw_: expected 9 coefficients");
  const std::vector<float> k(coefficients.begin(), coefficients.end());
  return {k[0], k[1], k[2], k[3], k[4], k[5], k[6], k[7], k[8]};
}

void adamw_(const Tensor& weight, const std::optional<Tensor>& remainder, const Tensor& mean, const Tensor& square,
            const Tensor& gradient, c10::ArrayRef<double> coefficients, int64_t threads, std::string_view instruction_set,
            std::string_view writes) {
  using headrace::Writes;
  TORCH_CHECK(writes == "all" || writes == "weights" || writes == "moments", "adamw_: writes must be all, weights or moments");
  const auto part = writes == "all" ? Writes::kAll : writes == "weights" ? Writes::kWeights : Writes::kMoments;
  const int64_t count = weight.numel();
  const auto dtype = remainder ? c10::kBFloat16 : c10::kFloat;
  const headrace::Buffers buffers{
      flat(weight, "weight", dtype, count),
      remainder ? static_cast<int16_t*>(flat(*remainder, "remainder", c10::kShort, count)) : nullptr,
      static_cast<float*>(flat(mean, "mean", c10::kFloat, count)),
      static_cast<float*>(flat(square, "square", c10::kFloat, count)),
      flat(gradient, "gradient", dtype, count),
  };
  headrace::adamw(buffers, unpacked(coefficients), count, threads, {instruction_set.data(), instruction_set.size()}, part);
}

void compact_adamw_(const Tensor& weight, const std::optional<Tensor>& remainder, const Tensor& mean, const Tensor& square,
                    const Tensor& gradient, const std::optional<Tensor>& scales, c10::ArrayRef<double> coefficients,
                    int64_t noise, int64_t threads, std::string_view instruction_set) {
  using headrace::Weights;
  const int64_t count = weight.numel();
  const auto dtype = remainder || weight.scalar_type() == c10::kBFloat16 ? c10::kBFloat16 : c10::kFloat;
  const auto weights = remainder ? Weights::kSplit : dtype == c10::kFloat ? Weights::kWhole : Weights::kStochastic;
  TORCH_CHECK(count % headrace::kBlock == 0, "compact_adamw_: the length must be a multiple of ", headrace::kBlock);
  TORCH_CHECK(scales || weights == Weights::kStochastic, "compact_adamw_: this state is not compact");
  const headrace::CompactBuffers buffers{
      weights,
      flat(weight, "weight", dtype, count),
      remainder ? static_cast<int16_t*>(flat(*remainder, "remainder", c10::kShort, count)) : nullptr,
      flat(mean, "mean", scales ? c10::kChar : c10::kFloat, count),
      flat(square, "square", scales ? c10::kByte : c10::kFloat, count),
      flat(gradient, "gradient", dtype, count),
      scales ? static_cast<int16_t*>(flat(*scales, "scales", c10::kShort, count / headrace::kBlock * 2)) : nullptr,
      static_cast<uint32_t>(noise),
  };
  headrace::compact_adamw(buffers, unpacked(coefficients), count, threads, {instruction_set.data(), instruction_set.size()});
}

void half_adamw_(const Tensor& weight, const Tensor& master, const Tensor& mean, const Tensor& square, const Tensor& gradient,
                 const std::optional<Tensor>& scales, c10::ArrayRef<double> coefficients, int64_t noise, int64_t threads,
                 std::string_view instruction_set) {
  const int64_t count = weight.numel();
  TORCH_CHECK(!scales || count % headrace::kBlock == 0, "half_adamw_: the length must be a multiple of ", headrace::kBlock);
  const headrace::HalfBuffers buffers{
      static_cast<uint16_t*>(flat(weight, "weight", c10::kHalf, count)),
      static_cast<float*>(flat(master, "master", c10::kFloat, count)),
      flat(mean, "mean", scales ? c10::kChar : c10::kFloat, count),
      flat(square, "square", scales ? c10::kByte : c10::kFloat, count),
      static_cast<const uint16_t*>(flat(gradient, "gradient", c10::kHalf, count)),
      scales ? static_cast<int16_t*>(flat(*scales, "scales", c10::kShort, count / headrace::kBlock * 2)) : nullptr,
      static_cast<uint32_t>(noise),
  };
  headrace::half_adamw(buffers, unpacked(coefficients), count, threads, {instruction_set.data(), instruction_set.size()});
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(headrace, m) {
  m.def("adamw_(Tensor(a!) weight, Tensor(b!)? remainder, Tensor(c!) mean, Tensor(d!) square, Tensor gradient, "
        "float[] coefficients, int threads, str instruction_set, str writes='all') -> ()", adamw_);
  m.def("compact_adamw_(Tensor(a!) weight, Tensor(b!)? remainder, Tensor(c!) mean, Tensor(d!) square, Tensor gradient, "
        "Tensor(e!)? scales, float[] coefficients, int noise, int threads, str instruction_set) -> ()", compact_adamw_);
  m.def("half_adamw_(Tensor(a!) weight, Tensor(b!) master, Tensor(c!) mean, Tensor(d!) square, Tensor gradient, "
        "Tensor(e!)? scales, float[] coefficients, int noise, int threads, str instruction_set) -> ()", half_adamw_);
  m.def("instruction_sets() -> str[]", headrace::instruction_sets);
}
