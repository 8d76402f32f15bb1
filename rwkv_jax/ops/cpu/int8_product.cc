// A few tokens times a matrix of int8, whose weights are widened to float32 only in registers.
#include <immintrin.h>

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <memory>
#include <thread>

#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;

// Only these functions need the instructions, so any x86-64 can load the library and ask `is_supported`.
#define AVX2 __attribute__((target("avx2,fma")))

namespace {

constexpr int64_t kRows = 4, kLanes = 8;  // The Python side checks that these divide the matrix.
constexpr int64_t kShareBytes = 1 << 17;  // Of weights, which a thread takes at once. Short runs read slowly.

struct Product {
  const float *x, *scale;
  const int8_t* codes;
  float* y;
  int64_t tokens, outputs, inputs, tiles_per_share, shares;
  std::atomic<int64_t> taken{0}, done{0};
};

// One row from each quarter of the matrix: the CPU prefetches four long runs better than many short ones.
// A token's sum has one order, whatever is beside it.
template <int kTokens>
AVX2 void Tile(const Product& p, int64_t row, int64_t token) {
  const int64_t inputs = p.inputs, apart = p.outputs / kRows;
  const int8_t* codes = p.codes + row * inputs;
  const float* x = p.x + token * inputs;
  __m256 sums[kRows][kTokens] = {};
  for (int64_t i = 0; i < inputs; i += kLanes) {
    for (int r = 0; r < kRows; ++r) {
      __m128i bytes = _mm_loadl_epi64(reinterpret_cast<const __m128i*>(codes + r * apart * inputs + i));
      __m256 weights = _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(bytes));
      for (int t = 0; t < kTokens; ++t) {
        sums[r][t] = _mm256_fmadd_ps(weights, _mm256_loadu_ps(x + t * inputs + i), sums[r][t]);
      }
    }
  }
  for (int t = 0; t < kTokens; ++t) {
    __m256 low = _mm256_hadd_ps(sums[0][t], sums[1][t]), high = _mm256_hadd_ps(sums[2][t], sums[3][t]);
    __m256 halves = _mm256_hadd_ps(low, high);
    __m128 totals = _mm_add_ps(_mm256_castps256_ps128(halves), _mm256_extractf128_ps(halves, 1));
    float* y = p.y + (token + t) * p.outputs + row;
    for (int r = 0; r < kRows; ++r) y[r * apart] = totals[r] * p.scale[row + r * apart];
  }
}

// A thread that wakes late finds no share left, and so touches no buffer.
void TakeShares(Product& p) {
  for (int64_t share; (share = p.taken++) < p.shares; ++p.done) {
    const int64_t first = share * p.tiles_per_share;
    for (int64_t row = first; row < std::min(first + p.tiles_per_share, p.outputs / kRows); ++row) {
      int64_t token = 0;
      for (; token + 3 <= p.tokens; token += 3) Tile<3>(p, row, token);  // That many sums fill the registers.
      if (token + 2 == p.tokens) Tile<2>(p, row, token);
      if (token + 1 == p.tokens) Tile<1>(p, row, token);
    }
  }
}

ffi::Error Multiply(ffi::ThreadPool threads, ffi::BufferR2<ffi::F32> x, ffi::BufferR2<ffi::S8> codes,
                    ffi::BufferR1<ffi::F32> scale, ffi::ResultBufferR2<ffi::F32> y) {
  auto p = std::make_shared<Product>();
  p->x = x.typed_data(), p->scale = scale.typed_data(), p->codes = codes.typed_data(), p->y = y->typed_data();
  p->tokens = x.dimensions()[0], p->outputs = codes.dimensions()[0], p->inputs = codes.dimensions()[1];
  p->tiles_per_share = std::max<int64_t>(kShareBytes / (p->inputs * kRows), 1);
  p->shares = (p->outputs / kRows + p->tiles_per_share - 1) / p->tiles_per_share;
  for (int64_t count = std::min(threads.num_threads(), p->shares); count > 1; --count) {
    threads.Schedule([p] { TakeShares(*p); });
  }
  TakeShares(*p);
  while (p->done < p->shares) std::this_thread::yield();  // Only for shares that are under way.
  return ffi::Error::Success();
}

}  // namespace

extern "C" int is_supported() { return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"); }

XLA_FFI_DEFINE_HANDLER_SYMBOL(int8_product, Multiply,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::ThreadPool>()
                                  .Arg<ffi::BufferR2<ffi::F32>>()
                                  .Arg<ffi::BufferR2<ffi::S8>>()
                                  .Arg<ffi::BufferR1<ffi::F32>>()
                                  .Ret<ffi::BufferR2<ffi::F32>>());
