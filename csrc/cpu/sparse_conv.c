// Variants: f32 f64 f16 bf16
#include "common/sparse_conv.h"

#include "cpu/simd.h"

static real parameter(const void* data, pcops_dtype dtype, int64_t i) {
  return dtype == PCOPS_F32 ? ((const float*)data)[i] : widen(((const scalar*)data)[i]);
}

static real weight_at(const pcops_sparse_conv_args* a, int64_t k, int64_t in, int64_t out) {
  if (a->adjoint && a->map.symmetric) k = a->map.offsets - 1 - k;
  const int64_t at = a->adjoint ? out * a->channels_in + in : in * a->channels_out + out;
  return widen(
      narrow(parameter(a->weight, a->weight_dtype, k * a->channels_in * a->channels_out + at)));
}

pcops_status PCOPS_VARIANT(pcops_sparse_conv)(pcops_context* ctx, const pcops_sparse_conv_args* a) {
  const scalar *feats = a->feats, *residual = a->residual;
  for (int64_t o = 0; o < a->map.rows_out; o++) {
    for (int64_t out = 0; out < a->channels_out; out++) {
      real sum = 0;
      for (int64_t k = 0; k < a->map.offsets; k++) {
        const int64_t i = sparse_neighbor(&a->map, k, o, ctx->fault);
        for (int64_t in = 0; i >= 0 && in < a->channels_in; in++) {
          sum += widen(feats[i * a->channels_in + in]) * weight_at(a, k, in, out);
        }
      }
      if (a->bias) sum += parameter(a->bias, a->bias_dtype, out);
      if (residual) sum += widen(residual[o * a->channels_out + out]);
      ((scalar*)a->out)[o * a->channels_out + out] = narrow(a->relu && sum < 0 ? 0 : sum);
    }
  }
  return PCOPS_OK;
}

pcops_status PCOPS_VARIANT(pcops_sparse_weight_grad)(pcops_context* ctx,
                                                     const pcops_sparse_weight_grad_args* a) {
  const scalar *feats = a->feats, *grad_out = a->grad_out;
  for (int64_t at = 0; at < a->map.offsets * a->channels_in * a->channels_out; at++) {
    const int64_t out = at % a->channels_out, in = at / a->channels_out % a->channels_in;
    real sum = 0;
    for (int64_t o = 0; o < a->map.rows_out; o++) {
      const int64_t i =
          sparse_neighbor(&a->map, at / a->channels_out / a->channels_in, o, ctx->fault);
      if (i >= 0)
        sum += widen(feats[i * a->channels_in + in]) * widen(grad_out[o * a->channels_out + out]);
    }
    if (a->weight_dtype == PCOPS_F32) {
      ((float*)a->grad_weight)[at] = (float)sum;
    } else {
      ((scalar*)a->grad_weight)[at] = narrow(sum);
    }
  }
  return PCOPS_OK;
}
