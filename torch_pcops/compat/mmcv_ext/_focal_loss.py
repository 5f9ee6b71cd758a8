"""The sigmoid focal loss of `mmcv._ext`, which mmdetection calls for CUDA tensors."""

import torch
from torch import Tensor

from torch_pcops.compat._shared.detection import buffer, given, store

__all__ = ["sigmoid_focal_loss_backward", "sigmoid_focal_loss_forward"]


def _terms(input: Tensor, target: Tensor, weight: Tensor, alpha: float) -> tuple[Tensor, ...]:
    """Whether each class is the label, the logit of the wrong answer, and the loss's factor.

    The label C is the background, which has the weight 1.
    """
    logits = given("input", input, "N", "C")
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    labels = buffer("target", target, torch.int64, len(logits))[:, None]
    hit = labels == torch.arange(logits.shape[1], device=logits.device)
    factor = logits.new_full((), alpha).where(hit, 1 - alpha)
    if len(weight := given("weight", weight, "C")):
        weight = buffer("weight", weight, weight.dtype, logits.shape[1])
        factor *= weight.where(hit, 1).prod(1, keepdim=True)
    return hit, torch.where(hit, -logits, logits), factor


def sigmoid_focal_loss_forward(
    input: Tensor, target: Tensor, weight: Tensor, output: Tensor, gamma: float, alpha: float
) -> None:
    """(N, C) losses. `weight` is one for each label, or empty."""
    _, wrong, factor = _terms(input, target, weight, alpha)
    loss = factor * wrong.sigmoid() ** gamma * torch.nn.functional.softplus(wrong, threshold=40)
    store("output", output, loss, input.dtype)


def sigmoid_focal_loss_backward(
    input: Tensor, target: Tensor, weight: Tensor, grad_input: Tensor, gamma: float, alpha: float
) -> None:
    """Each loss's derivative by its logit."""
    hit, wrong, factor = _terms(input, target, weight, alpha)
    p, entropy = wrong.sigmoid(), torch.nn.functional.softplus(wrong, threshold=40)
    slope = factor * p**gamma * torch.addcmul(p, 1 - p, entropy, value=gamma)
    store("grad_input", grad_input, torch.where(hit, -slope, slope), input.dtype)
