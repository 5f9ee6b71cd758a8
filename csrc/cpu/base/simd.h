// The vocabulary of a CPU kernel that is compiled several times.
//
// A file with the line "// Variants: f32 f64" is built for each instruction set and each type it
// lists, out of f32, f64, f16, bf16 and any. "any" serves every dtype without a variant of its
// own, and computes in float. The file exports `PCOPS_VARIANT(pcops_NAME)`; the rest is static.
//
//   scalar   an element as stored            real    an element as computed: float or double
//   vreal    LANES reals, with + - * /       vint    LANES integers as wide as a real
//   vmask    a comparison's result, with & | ~
#ifndef PCOPS_CPU_BASE_SIMD_H
#define PCOPS_CPU_BASE_SIMD_H

#include <math.h>
#include <string.h>

#include "common/distance.h"
#include "cpu/base/half.h"

#define PCOPS_JOIN_(a, b) a##b
#define PCOPS_JOIN(a, b) PCOPS_JOIN_(a, b)
#define PCOPS_VARIANT(name) PCOPS_JOIN(name, PCOPS_SUFFIX)

#ifdef PCOPS_TYPE_F64
typedef double real;
typedef int64_t lane_int;
#define BY_REAL(for_float, for_double) for_double
#else
typedef float real;
typedef int32_t lane_int;
#define BY_REAL(for_float, for_double) for_float
#endif

#if defined(__AVX512F__)
#define VECTOR_BYTES 64
#define VECTOR_TO_F16 _mm512_cvtps_ph
#define X86(op) BY_REAL(_mm512_##op##_ps, _mm512_##op##_pd)
#elif defined(__AVX2__)
#define VECTOR_BYTES 32
#define VECTOR_TO_F16 _mm256_cvtps_ph
#define X86(op) BY_REAL(_mm256_##op##_ps, _mm256_##op##_pd)
#else
#define VECTOR_BYTES 16
#endif
#define LANES (VECTOR_BYTES / BY_REAL(4, 8))
#define FOR_LANES(i) for (int i = 0; (i) < LANES; (i)++)

typedef real vreal __attribute__((vector_size(VECTOR_BYTES)));
typedef lane_int vint __attribute__((vector_size(VECTOR_BYTES)));

PCOPS_INLINE real real_fma(real a, real b, real c) { return BY_REAL(fmaf, fma)(a, b, c); }
PCOPS_INLINE real real_sqrt(real x) { return BY_REAL(sqrtf, sqrt)(x); }
PCOPS_INLINE real real_abs(real x) { return BY_REAL(fabsf, fabs)(x); }
PCOPS_INLINE real dist2(real dx, real dy, real dz) {
  return BY_REAL(pcops_dist2_f32, pcops_dist2_f64)(dx, dy, dz);
}

// Loads and stores need only the element's alignment.
PCOPS_INLINE vreal vload(const real* from) {
  vreal v;
  memcpy(&v, from, sizeof v);
  return v;
}
PCOPS_INLINE void vstore(real* to, vreal v) { memcpy(to, &v, sizeof v); }
PCOPS_INLINE vreal vsplat(real x) { return x - (vreal){0}; }

// vfma rounds once on every instruction set, as anything that decides an index must. vmuladd is
// whichever form is fast. vmin and vmax give `b` if either operand is NaN.
#ifdef X86
PCOPS_INLINE vreal vfma(vreal a, vreal b, vreal c) { return X86(fmadd)(a, b, c); }
PCOPS_INLINE vreal vsqrt(vreal v) { return X86(sqrt)(v); }
PCOPS_INLINE vreal vmin(vreal a, vreal b) { return X86(min)(a, b); }
PCOPS_INLINE vreal vmax(vreal a, vreal b) { return X86(max)(a, b); }
#else
PCOPS_INLINE vreal vfma(vreal a, vreal b, vreal c) {
  FOR_LANES(i) c[i] = real_fma(a[i], b[i], c[i]);
  return c;
}
PCOPS_INLINE vreal vsqrt(vreal v) {
  FOR_LANES(i) v[i] = real_sqrt(v[i]);
  return v;
}
PCOPS_INLINE vreal vmin(vreal a, vreal b) {
  FOR_LANES(i) a[i] = a[i] < b[i] ? a[i] : b[i];
  return a;
}
PCOPS_INLINE vreal vmax(vreal a, vreal b) {
  FOR_LANES(i) a[i] = a[i] > b[i] ? a[i] : b[i];
  return a;
}
#endif

// clang does not define __FP_FAST_FMAF.
#if defined(__FP_FAST_FMAF) || defined(__FMA__) || defined(__ARM_FEATURE_FMA)
PCOPS_INLINE vreal vmuladd(vreal a, vreal b, vreal c) { return vfma(a, b, c); }
#else
PCOPS_INLINE vreal vmuladd(vreal a, vreal b, vreal c) { return a * b + c; }
#endif

PCOPS_INLINE vreal vabs(vreal v) { return (vreal)((vint)v & ~(vint)vsplat((real)-0.0)); }
PCOPS_INLINE vreal vdist2(vreal dx, vreal dy, vreal dz) {
  return vfma(dz, dz, vfma(dx, dx, dy * dy));
}

// Comparisons with NaN are false. vselect takes `a` where the mask holds; vbits packs the mask
// with lane 0 lowest.
#ifdef __AVX512F__
typedef BY_REAL(__mmask16, __mmask8) vmask;
#define COMPARE BY_REAL(_mm512_cmp_ps_mask, _mm512_cmp_pd_mask)
PCOPS_INLINE vmask vlt(vreal a, vreal b) { return COMPARE(a, b, _CMP_LT_OQ); }
PCOPS_INLINE vmask vle(vreal a, vreal b) { return COMPARE(a, b, _CMP_LE_OQ); }
PCOPS_INLINE vmask veq(vreal a, vreal b) { return COMPARE(a, b, _CMP_EQ_OQ); }
PCOPS_INLINE vreal vselect(vmask m, vreal a, vreal b) { return X86(mask_blend)(m, b, a); }
PCOPS_INLINE unsigned vbits(vmask m) { return m; }
#else
typedef vint vmask;
PCOPS_INLINE vmask vlt(vreal a, vreal b) { return a < b; }
PCOPS_INLINE vmask vle(vreal a, vreal b) { return a <= b; }
PCOPS_INLINE vmask veq(vreal a, vreal b) { return a == b; }
#ifdef X86
PCOPS_INLINE vreal vselect(vmask m, vreal a, vreal b) { return X86(blendv)(b, a, (vreal)m); }
PCOPS_INLINE unsigned vbits(vmask m) { return (unsigned)X86(movemask)((vreal)m); }
#else
PCOPS_INLINE vreal vselect(vmask m, vreal a, vreal b) {
  return (vreal)((m & (vint)a) | (~m & (vint)b));
}
PCOPS_INLINE unsigned vbits(vmask m) {
  unsigned bits = 0;
  FOR_LANES(i) bits |= (unsigned)(m[i] & 1) << i;
  return bits;
}
#endif
#endif

PCOPS_INLINE real vsum(vreal v) {
  real sum = 0;
  FOR_LANES(i) sum += v[i];
  return sum;
}

// Between stored and computed elements: widen and narrow for one, vwiden and vnarrow for LANES.
#if defined(PCOPS_TYPE_F16) || defined(PCOPS_TYPE_BF16)
typedef uint16_t scalar;
typedef scalar vscalar __attribute__((vector_size(VECTOR_BYTES / 2)));
#ifdef PCOPS_TYPE_F16
PCOPS_INLINE real widen(scalar x) { return widen_f16(x); }
PCOPS_INLINE scalar narrow(real x) { return narrow_f16(x); }
#else
PCOPS_INLINE real widen(scalar x) { return widen_bf16(x); }
PCOPS_INLINE scalar narrow(real x) { return narrow_bf16(x); }
#endif

PCOPS_INLINE vreal vwiden(const scalar* from) {
  vscalar stored;
  memcpy(&stored, from, sizeof stored);
#if defined(PCOPS_TYPE_F16) && defined(__AVX512F__)
  return _mm512_cvtph_ps((__m256i)stored);
#elif defined(PCOPS_TYPE_F16) && defined(__AVX2__)
  return _mm256_cvtph_ps((__m128i)stored);
#else
  vreal v = {0};
  FOR_LANES(i) v[i] = widen(stored[i]);
  return v;
#endif
}

PCOPS_INLINE void vnarrow(scalar* to, vreal v) {
#if defined(PCOPS_TYPE_F16) && defined(X86)
  const vscalar stored = (vscalar)(VECTOR_TO_F16(v, _MM_FROUND_TO_NEAREST_INT));
  memcpy(to, &stored, sizeof stored);
#elif defined(PCOPS_TYPE_BF16)
  // GCC does not vectorise `narrow` once it is inlined.
  typedef uint32_t vwords __attribute__((vector_size(VECTOR_BYTES)));
  const vwords bits = (vwords)v, nan = (vwords)(v != v);
  const vwords rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  const vscalar stored = __builtin_convertvector((rounded & ~nan) | (0x7fc0 & nan), vscalar);
  memcpy(to, &stored, sizeof stored);
#else
  FOR_LANES(i) to[i] = narrow(v[i]);
#endif
}
#else
typedef real scalar;
PCOPS_INLINE real widen(scalar x) { return x; }
PCOPS_INLINE scalar narrow(real x) { return x; }
PCOPS_INLINE vreal vwiden(const scalar* from) { return vload(from); }
PCOPS_INLINE void vnarrow(scalar* to, vreal v) { vstore(to, v); }
#endif

#endif
