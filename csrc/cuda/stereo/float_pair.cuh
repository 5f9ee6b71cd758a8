// A stand-in for double on GPUs that are 64 times slower at it: the unevaluated sum of two floats.
// A sum takes eight instructions and keeps about 46 bits. An infinity turns into NaN.
#pragma once

#include "cuda/base/warp.cuh"

namespace pcops {

struct alignas(8) FloatPair {
  float high, low;

  __device__ explicit operator float() const { return high + low; }
};

// Knuth's two-sum: `low` is exactly what rounding took from `high`.
__device__ inline FloatPair exact_sum(float a, float b) {
  const float high = __fadd_rn(a, b), of_b = high - a;
  return {high, (a - (high - of_b)) + (b - of_b)};
}

__device__ inline FloatPair operator+(FloatPair a, float b) {
  const FloatPair sum = exact_sum(a.high, b);
  return {sum.high, sum.low + a.low};
}
__device__ inline FloatPair operator+(FloatPair a, FloatPair b) {
  return FloatPair{a.high, a.low + b.low} + b.high;
}
__device__ inline FloatPair operator-(FloatPair a, FloatPair b) {
  return a + FloatPair{-b.high, -b.low};
}
template <typename Term>
__device__ void operator+=(FloatPair& a, Term b) {
  a = a + b;
}

// The wide products. No double one is fused into a later sum, unless by multiply_add.
__device__ inline FloatPair wide_product(float a, float b) {
  const float high = __fmul_rn(a, b);
  return {high, fmaf(a, b, -high)};
}
__device__ inline FloatPair wide_product(FloatPair a, float b) {
  const FloatPair product = wide_product(a.high, b);
  return {product.high, fmaf(a.low, b, product.low)};
}
__device__ inline FloatPair wide_product(FloatPair a, FloatPair b) {
  const FloatPair product = wide_product(a, b.high);
  return {product.high, fmaf(a.high, b.low, product.low)};
}
__device__ inline double wide_product(double a, double b) { return __dmul_rn(a, b); }

template <typename Factor>
__device__ FloatPair multiply_add(Factor a, float b, FloatPair sum) {
  return sum + wide_product(a, b);
}
__device__ inline double multiply_add(double a, double b, double sum) { return fma(a, b, sum); }

__device__ inline FloatPair from_lane(FloatPair x, int lane) {
  return {from_lane(x.high, lane), from_lane(x.low, lane)};
}

// Arrays of double hold either type. A number that fits a float is the first half of its pair.
template <typename Stored>
__device__ Stored load_as(const double* from) {
  if constexpr (std::is_same_v<Stored, FloatPair>) {
    const float2 pair = __ldg(reinterpret_cast<const float2*>(from));
    return {pair.x, pair.y};
  } else {
    return __ldg(reinterpret_cast<const Stored*>(from));
  }
}

__device__ inline double as_pair_bits(double x) {
  const auto high = static_cast<float>(x), low = isfinite(high) ? static_cast<float>(x - high) : 0;
  return __hiloint2double(__float_as_int(low), __float_as_int(high));
}
__device__ inline double from_pair_bits(double bits) {
  return double{__int_as_float(__double2loint(bits))} + __int_as_float(__double2hiint(bits));
}

}  // namespace pcops
