"""CityDreamer's `extrude_tensor_ext`, and the layer and Function that go with it."""

from torch import Tensor, nn

from torch_pcops._ops.extrude import ExtrudeFunction, extrude


def forward(seg_map: Tensor, height_field: Tensor, max_height: int) -> Tensor:
    """(B, 1, H, W) twice -> (B, H, W, max_height): the label up to each height inclusive."""
    return extrude(seg_map, height_field, max_height)


class ExtrudeTensorFunction(ExtrudeFunction):
    pass


class TensorExtruder(nn.Module):
    """:func:`forward` as a layer. It refuses a column that does not fit, which synchronises."""

    def __init__(self, max_height: int = 256) -> None:
        super().__init__()
        self.max_height = max_height

    def forward(self, seg_map: Tensor, height_field: Tensor) -> Tensor:
        volume = extrude(seg_map, height_field, self.max_height)
        if height_field.numel() and (top := int(height_field.long().max())) >= self.max_height:
            raise ValueError(f"height_field must stay below {self.max_height}, got {top}")
        return volume
