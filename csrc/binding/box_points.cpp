// The raw operators on points in boxes.
#include "pcops/box_points.h"

#include "binding/clouds.h"

// The arguments with which each of them opens.
#define SCENES \
  "Tensor points, Tensor boxes, Tensor? lengths, Tensor? ptr, Tensor? box_ptr, float margin, "

namespace pcops {
namespace {

struct Scenes {
  Dim b{"B"};
  Clouds points, boxes;
  pcops_scenes args;

  Scenes(Call& call, const Tensor& xyz, const Tensor& rois, const MaybeTensor& lengths,
         const MaybeTensor& ptr, const MaybeTensor& box_ptr, double margin)
      : points(call, {"points", xyz, "lengths", lengths, "ptr", ptr}, kReals, b, "N", 3),
        boxes(call, {"boxes", rois, "", std::nullopt, "box_ptr", box_ptr}, points.dtype, b, "T", 7,
              points.flat),
        args{b, points.dtype, points.args, boxes.args, margin} {}
};

void points_in_boxes(const Tensor& points, const Tensor& boxes, const MaybeTensor& lengths,
                     const MaybeTensor& ptr, const MaybeTensor& box_ptr, double margin, bool mask,
                     const Tensor& out) {
  Call call("points_in_boxes");
  Scenes scenes(call, points, boxes, lengths, ptr, box_ptr, margin);
  pcops_points_in_boxes_args args = {scenes.args, nullptr, nullptr};
  if (mask) {
    args.mask = scenes.points.out(call, "out", out, PCOPS_BOOL, scenes.boxes.n).as<bool>();
  } else {
    args.first = scenes.points.out(call, "out", out, PCOPS_I64).as<int64_t>();
  }
  call.run(pcops_points_in_boxes, args);
}

void box_query(const Tensor& points, const Tensor& boxes, const MaybeTensor& lengths,
               const MaybeTensor& ptr, const MaybeTensor& box_ptr, double margin, bool repeat,
               const Tensor& out) {
  Call call("box_query");
  Scenes scenes(call, points, boxes, lengths, ptr, box_ptr, margin);
  Dim k{"k"};
  const Array found = scenes.boxes.out(call, "out", out, PCOPS_I64, k);
  call.run(pcops_box_query, {scenes.args, k, repeat, found.as<int64_t>()});
}

// The mean is taken unless there are `winners`.
void run_pool(Call& call, Scenes& scenes, const Tensor& feats, const Tensor& pooled,
              const Tensor& lists, const MaybeTensor& winners, bool backward) {
  Dim x{"X"}, y{"Y"}, z{"Z"}, c{"C"}, width{"1 + max_points"};
  const auto by_cell = [&](const char* name, const auto& tensor, Types types, Dim& last) {
    return backward ? scenes.boxes.in(call, name, tensor, types, x, y, z, last)
                    : scenes.boxes.out(call, name, tensor, types, x, y, z, last);
  };
  const pcops_dtype dtype = scenes.args.dtype;
  const Array rows = backward ? scenes.points.out(call, "feats", feats, dtype, c)
                              : scenes.points.in(call, "feats", feats, dtype, c);
  const Array values = by_cell("pooled", pooled, dtype, c);
  const Array members = by_cell("lists", lists, PCOPS_I32, width);
  const Array maxima = by_cell("winners", winners, PCOPS_I32, c);
  call.run(backward ? pcops_roi_pool_backward : pcops_roi_pool, {.scenes = scenes.args,
                                                                 .cells = {x, y, z},
                                                                 .channels = c,
                                                                 .max_points = width - 1,
                                                                 .mean = !winners,
                                                                 .feats = rows.data,
                                                                 .pooled = values.data,
                                                                 .lists = members.as<int32_t>(),
                                                                 .winners = maxima.as<int32_t>()});
}

void roi_pool(const Tensor& points, const Tensor& boxes, const MaybeTensor& lengths,
              const MaybeTensor& ptr, const MaybeTensor& box_ptr, double margin,
              const Tensor& feats, const Tensor& pooled, const Tensor& lists,
              const MaybeTensor& winners) {
  Call call("roi_pool");
  Scenes scenes(call, points, boxes, lengths, ptr, box_ptr, margin);
  run_pool(call, scenes, feats, pooled, lists, winners, false);
}

void roi_pool_backward(const Tensor& points, const Tensor& boxes, const MaybeTensor& lengths,
                       const MaybeTensor& ptr, const MaybeTensor& box_ptr, double margin,
                       const Tensor& grad_feats, const Tensor& grad, const Tensor& lists,
                       const MaybeTensor& winners) {
  Call call("roi_pool");
  Scenes scenes(call, points, boxes, lengths, ptr, box_ptr, margin);
  run_pool(call, scenes, grad_feats, grad, lists, winners, true);
}

}  // namespace

PCOPS_BIND(points_in_boxes, SCENES "bool mask, Tensor(a!) out")
PCOPS_BIND(box_query, SCENES "bool repeat, Tensor(a!) out")
PCOPS_BIND(roi_pool,
           SCENES "Tensor feats, Tensor(a!) pooled, Tensor(b!) lists, Tensor(c!)? winners")
PCOPS_BIND(roi_pool_backward,
           SCENES "Tensor(a!) grad_feats, Tensor grad, Tensor lists, Tensor? winners")

}  // namespace pcops
