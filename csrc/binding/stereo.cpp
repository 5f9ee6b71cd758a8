// The raw operators on pairs of images.
#include "binding/call.h"
#include "pcops/photometric.h"
#include "pcops/proj_nn.h"
#include "pcops/xcorrvol.h"

namespace pcops {
namespace {

// Two images of one shape and type. The batch axis may be left out, here and in their like.
struct ImagePair {
  ImagePair(Call& owner, const char* first_name, const Tensor& first, const char* second_name,
            const Tensor& second)
      : call(owner), batched(first.dim() != 3) {
    if (!batched) b.size = 1;
    const Array array = in(first_name, first, kFloats, c);
    dtype = array.dtype;
    images[0] = array.data;
    images[1] = in(second_name, second, dtype, c).data;
  }

  Array in(const char* name, const Tensor& tensor, Types types, Extent planes) {
    return batched ? call.in(name, tensor, types, {b, planes, h, w})
                   : call.in(name, tensor, types, {planes, h, w});
  }

  template <typename Given>
  void* out(const char* name, const Given& tensor, Extent planes) {
    return batched ? call.out(name, tensor, dtype, {b, planes, h, w}).data
                   : call.out(name, tensor, dtype, {planes, h, w}).data;
  }

  Call& call;
  bool batched;
  Dim b{"B"}, c{"C"}, h{"H"}, w{"W"};
  pcops_dtype dtype;
  const void* images[2];
};

pcops_xcorrvol_args xcorrvol_args(const ImagePair& p, int64_t disps, int64_t block, void* volume) {
  return {p.b, p.c, p.h, p.w, disps, block, p.dtype, {p.images[0], p.images[1]}, volume, {}};
}

void xcorrvol(const Tensor& left, const Tensor& right, int64_t block_size, const Tensor& volume) {
  Call call("xcorrvol");
  ImagePair p(call, "left", left, "right", right);
  Dim disps{"n_disps"};
  void* out = p.out("volume", volume, disps);
  call.run(pcops_xcorrvol, xcorrvol_args(p, disps, block_size, out));
}

void xcorrvol_backward(const Tensor& grad_volume, const Tensor& left, const Tensor& right,
                       int64_t block_size, const MaybeTensor& grad_left,
                       const MaybeTensor& grad_right) {
  Call call("xcorrvol");
  ImagePair p(call, "left", left, "right", right);
  Dim disps{"n_disps"};
  const Array upstream = p.in("grad_volume", grad_volume, p.dtype, disps);
  pcops_xcorrvol_args args = xcorrvol_args(p, disps, block_size, upstream.data);
  args.grads[0] = p.out("grad_left", grad_left, p.c);
  args.grads[1] = p.out("grad_right", grad_right, p.c);
  call.run(pcops_xcorrvol_backward, args);
}

pcops_photometric_args photometric_args(const ImagePair& p, int64_t block, int64_t kind, double eps,
                                        void* loss) {
  const auto known = static_cast<pcops_photometric_kind>(p.call.within("kind", kind, 0, 3));
  return {p.b, p.c, p.h, p.w, block, known, eps, p.dtype, {p.images[0], p.images[1]}, loss, {}};
}

void photometric_loss(const Tensor& estimate, const Tensor& target, int64_t block_size,
                      int64_t kind, double eps, const Tensor& loss) {
  Call call("photometric_loss");
  ImagePair p(call, "estimate", estimate, "target", target);
  void* out = p.out("loss", loss, 1);
  call.run(pcops_photometric, photometric_args(p, block_size, kind, eps, out));
}

void photometric_loss_backward(const Tensor& grad_loss, const Tensor& estimate,
                               const Tensor& target, int64_t block_size, int64_t kind, double eps,
                               const MaybeTensor& grad_estimate, const MaybeTensor& grad_target) {
  Call call("photometric_loss");
  ImagePair p(call, "estimate", estimate, "target", target);
  const Array upstream = p.in("grad_loss", grad_loss, p.dtype, 1);
  pcops_photometric_args args = photometric_args(p, block_size, kind, eps, upstream.data);
  args.grads[0] = p.out("grad_estimate", grad_estimate, p.c);
  args.grads[1] = p.out("grad_target", grad_target, p.c);
  call.run(pcops_photometric_backward, args);
}

void proj_nn(const Tensor& xyz0, const Tensor& xyz1, const Tensor& intrinsics, int64_t patch_size,
             bool legacy, const Tensor& idx) {
  Call call("proj_nn");
  Dim b{"B"}, h{"H"}, w{"W"};
  const Array from = call.in("xyz0", xyz0, kReals, {b, h, w, 3});
  const Array to = call.in("xyz1", xyz1, from.dtype, {b, h, w, 3});
  const bool per_image = intrinsics.dim() == 3;
  const Array cameras = per_image ? call.in("intrinsics", intrinsics, from.dtype, {b, 3, 3})
                                  : call.in("intrinsics", intrinsics, from.dtype, {3, 3});
  const Array out = call.out("idx", idx, PCOPS_I64, {b, h, w});
  call.run(pcops_proj_nn, {.batch = b,
                           .height = h,
                           .width = w,
                           .patch = patch_size,
                           .camera_per_image = per_image,
                           .legacy = legacy,
                           .dtype = from.dtype,
                           .xyz0 = from.data,
                           .xyz1 = to.data,
                           .cameras = cameras.data,
                           .out = out.as<int64_t>()});
}

}  // namespace

PCOPS_BIND(xcorrvol, "Tensor left, Tensor right, int block_size, Tensor(a!) volume")
PCOPS_BIND(xcorrvol_backward,
           "Tensor grad_volume, Tensor left, Tensor right, int block_size, "
           "Tensor(a!)? grad_left, Tensor(b!)? grad_right")
PCOPS_BIND(photometric_loss,
           "Tensor estimate, Tensor target, int block_size, int kind, float eps, Tensor(a!) loss")
PCOPS_BIND(photometric_loss_backward,
           "Tensor grad_loss, Tensor estimate, Tensor target, int block_size, int kind, float eps, "
           "Tensor(a!)? grad_estimate, Tensor(b!)? grad_target")
PCOPS_BIND(
    proj_nn,
    "Tensor xyz0, Tensor xyz1, Tensor intrinsics, int patch_size, bool legacy, Tensor(a!) idx")

}  // namespace pcops
