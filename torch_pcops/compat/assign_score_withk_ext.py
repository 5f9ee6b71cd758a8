"""mmdetection3d 0.x's `assign_score_withk_ext`, which every model imports and only PAConv calls."""

from torch_pcops.compat._shared.unserved import unserved

assign_score_withk_forward_wrapper = unserved("assign_score_withk_forward_wrapper")
assign_score_withk_backward_wrapper = unserved("assign_score_withk_backward_wrapper")
