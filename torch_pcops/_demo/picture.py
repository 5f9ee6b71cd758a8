"""The demo's picture: one panel a stage."""

from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor

from torch_pcops._demo.stereo import DISPARITIES

BACKDROP = "#cfe0f0"


def _array(x: Tensor) -> np.ndarray:
    return x.cpu().numpy()


class Picture:
    def __init__(self) -> None:
        self.figure = Figure(figsize=(15, 7.6), layout="constrained")
        self.panels = iter(self.figure.subplots(2, 3).flat)

    def _next(self, title: str) -> Axes:
        axes = next(self.panels)
        axes.set(title=title, xticks=[], yticks=[])
        return axes

    def image(self, title: str, colour: Tensor) -> None:
        self._next(title).imshow(_array(colour))

    def disparity(self, title: str, disparity: Tensor) -> None:
        self._next(title).imshow(_array(disparity), cmap="turbo", vmin=0, vmax=DISPARITIES)

    def cloud(self, title: str, points: Tensor, colour: Tensor) -> None:
        """Seen from a little to the right of the camera, so that errors in depth show."""
        x, y, z = _array(points).T
        across, away = 0.94 * x + 0.34 * (z - 2.6), 0.94 * z - 0.34 * x
        order = np.argsort(-away)
        axes = self._next(title)
        axes.scatter((across / away)[order], -(y / away)[order], 6, _array(colour)[order], lw=0)
        axes.set(xlim=(-0.36, 0.6), ylim=(-0.33, 0.32), facecolor=BACKDROP, aspect="equal")

    def volume(self, title: str, volume: Tensor) -> None:
        """The voxels in oblique projection, back to front."""
        z, x, up = _array(volume.flip(0).nonzero()).T
        z = volume.shape[0] - z
        axes = self._next(title)
        axes.scatter(
            x + 0.3 * z, up + 0.45 * z, 14, up - 0.15 * z, marker="s", cmap="viridis", lw=0
        )
        axes.set(facecolor=BACKDROP, aspect="equal", adjustable="datalim")

    def save(self, path: Path) -> None:
        self.figure.savefig(path, dpi=90)
