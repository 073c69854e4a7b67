// RMSNorm straight to FP8, as the next matmul's input, and back again. On a GPU the buffers are
// device memory, and each call takes a Context, as in normalise.cpp.
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <fusenorm/fusenorm.hpp>
#include <vector>

int main() {
  using fusenorm::dense, fusenorm::DType;
  const std::vector<std::int64_t> shape{2, 3, 256};  // it need not be known until run time
  const std::int64_t rows = shape[0] * shape[1], width = shape[2];
  std::vector<float> x(rows * width), y(x.size()), back(x.size());
  for (std::size_t i = 0; i < x.size(); ++i) x[i] = 3 * std::cos(static_cast<float>(i));

  const fusenorm::Fp8Options options{.group = 128};
  const std::size_t bytes = fusenorm::scale_bytes(rows, width, options);
  std::vector<std::uint8_t> codes(x.size());
  std::vector<float> scales(bytes / sizeof(float));
  const fusenorm::Fp8Tensor fp8{dense(codes.data(), DType::float8_e4m3, shape), scales.data(),
                                bytes, options};

  const fusenorm::View plain = dense(y.data(), DType::float32, shape);
  fusenorm::norm_forward({.x = dense(x.data(), DType::float32, shape)},
                         {.y = {.plain = plain, .fp8 = fp8}});
  fusenorm::dequantize(fp8, dense(back.data(), DType::float32, shape));

  // The cast by itself gives the same bytes as the norm's own.
  const std::vector<std::uint8_t> fused = codes;
  fusenorm::quantize(plain, fp8);

  float error = 0;
  for (std::size_t i = 0; i < y.size(); ++i) error = std::max(error, std::abs(back[i] - y[i]));
  std::printf("FP8: the largest error is %g\n", error);
  return error < 0.06F && codes == fused ? 0 : 1;
}
