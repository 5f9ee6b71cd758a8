// The raw operators of extrusion.
#include "pcops/extrude.h"

#include "binding/call.h"

namespace pcops {
namespace {

void extrude(const Tensor& seg_map, const Tensor& height_field, const Tensor& volume) {
  Call call("extrude");
  Dim b{"B"}, h{"H"}, w{"W"}, depth{"max_height"};
  const Array in = call.in("seg_map", seg_map, {kFloats, kIntegers, PCOPS_BOOL}, {b, 1, h, w});
  const Array heights = call.in("height_field", height_field, kIntegers, {b, 1, h, w});
  const Array out = call.out("volume", volume, in.dtype, {b, h, w, depth});
  call.run(pcops_extrude, {.pixels = b * h * w,
                           .depth = depth,
                           .dtype = in.dtype,
                           .height_dtype = heights.dtype,
                           .in = in.data,
                           .heights = heights.data,
                           .out = out.data});
}

void extrude_backward(const Tensor& grad_volume, const Tensor& height_field,
                      const Tensor& grad_seg_map) {
  Call call("extrude");
  Dim b{"B"}, h{"H"}, w{"W"}, depth{"max_height"};
  const Array in = call.in("grad_volume", grad_volume, kFloats, {b, h, w, depth});
  const Array heights = call.in("height_field", height_field, kIntegers, {b, 1, h, w});
  const Array out = call.out("grad_seg_map", grad_seg_map, in.dtype, {b, 1, h, w});
  call.run(pcops_extrude_backward, {.pixels = b * h * w,
                                    .depth = depth,
                                    .dtype = in.dtype,
                                    .height_dtype = heights.dtype,
                                    .in = in.data,
                                    .heights = heights.data,
                                    .out = out.data});
}

}  // namespace

PCOPS_BIND(extrude, "Tensor seg_map, Tensor height_field, Tensor(a!) volume")
PCOPS_BIND(extrude_backward, "Tensor grad_volume, Tensor height_field, Tensor(a!) grad_seg_map")

}  // namespace pcops
