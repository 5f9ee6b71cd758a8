// The raw operators of box overlap and suppression.
#include "pcops/box_overlap.h"

#include "binding/call.h"

namespace pcops {
namespace {

pcops_box_format format_of(const char* op, const char* name, const Array& boxes, int64_t columns,
                           bool bev) {
  if (columns != 5 && columns != 7) {
    raise(Error::kValue, op,
          std::string(name) + " must have the columns (x, y, z, dx, dy, dz, yaw) or " +
              "(x, y, dx, dy, yaw), got " + std::to_string(columns));
  }
  return {boxes.dtype, static_cast<int>(columns), bev};
}

pcops_box_iou_args operands(Call& call, const Tensor& a, const Tensor& b, bool aligned, bool bev,
                            bool normalize) {
  Dim n{"N"}, m{"M"}, columns{"columns"};
  const Array first = call.in("a", a, kReals, {n, columns});
  const pcops_box_format format = format_of("iou", "a", first, columns, bev);
  const Array second = call.in("b", b, first.dtype, {aligned ? n : m, columns});
  return {n,           aligned ? n : m, format,  aligned, normalize, first.data,
          second.data, nullptr,         nullptr, nullptr, nullptr};
}

void box_iou(const Tensor& a, const Tensor& b, bool aligned, bool bev, bool normalize,
             const Tensor& out) {
  Call call("iou");
  pcops_box_iou_args args = operands(call, a, b, aligned, bev, normalize);
  const pcops_dtype dtype = args.format.dtype;
  args.out = call.out("out", out, dtype, aligned ? Shape{args.n} : Shape{args.n, args.m}).data;
  call.run(pcops_box_iou, args);
}

void box_iou_backward(const Tensor& grad, const Tensor& a, const Tensor& b, bool aligned, bool bev,
                      bool normalize, const MaybeTensor& grad_a, const MaybeTensor& grad_b) {
  Call call("iou");
  pcops_box_iou_args args = operands(call, a, b, aligned, bev, normalize);
  const pcops_dtype dtype = args.format.dtype;
  args.grad_out =
      call.in("grad", grad, dtype, aligned ? Shape{args.n} : Shape{args.n, args.m}).data;
  args.grad_a = call.out("grad_a", grad_a, dtype, {args.n, args.format.columns}).data;
  args.grad_b = call.out("grad_b", grad_b, dtype, {args.m, args.format.columns}).data;
  call.run(pcops_box_iou_backward, args);
}

void box_nms(const Tensor& boxes, const MaybeTensor& order, double threshold,
             const MaybeTensor& groups, bool bev, const Tensor& keep, const Tensor& count) {
  Call call("nms");
  Dim n{"N"}, columns{"columns"}, max_keep{"max_keep"};
  const Array in = call.in("boxes", boxes, kReals, {n, columns});
  const pcops_box_format format = format_of("nms", "boxes", in, columns, bev);
  const Array ranked = call.in("scores", order, PCOPS_I64, {n});
  const Array labels = call.in("groups", groups, kIndices, {n});
  const Array kept = call.out("keep", keep, PCOPS_I64, {max_keep});
  const Array total = call.out("count", count, PCOPS_I64, {});
  call.run(pcops_box_nms, {.n = n,
                           .max_keep = max_keep,
                           .format = format,
                           .threshold = threshold,
                           .boxes = in.data,
                           .order = ranked.as<int64_t>(),
                           .groups = labels.indices(),
                           .keep = kept.as<int64_t>(),
                           .count = total.as<int64_t>()});
}

}  // namespace

PCOPS_BIND(box_iou, "Tensor a, Tensor b, bool aligned, bool bev, bool normalize, Tensor(a!) out")
PCOPS_BIND(box_iou_backward,
           "Tensor grad, Tensor a, Tensor b, bool aligned, bool bev, bool normalize, "
           "Tensor(a!)? grad_a, Tensor(b!)? grad_b")
PCOPS_BIND(box_nms,
           "Tensor boxes, Tensor? order, float threshold, Tensor? groups, bool bev, "
           "Tensor(a!) keep, Tensor(b!) count")

}  // namespace pcops
