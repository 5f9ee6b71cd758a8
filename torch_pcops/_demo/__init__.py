"""``python -m torch_pcops demo``: a real stereo pair through the ops, scored at every stage."""

import sys
import time
from pathlib import Path

import torch
from torch import Tensor

from torch_pcops import furthest_point_sample, gather_points
from torch_pcops._demo import cloud, stereo
from torch_pcops._demo.picture import Picture

SAMPLES = 50_000
WRONG_PIXELS = 2.0  # a point is wrong if its disparity is further than this from the truth


class _Stages:
    """Prints each stage as it starts, its progress, and then its time and quality."""

    def start(self, name: str) -> None:
        self.name, self.began = name, time.perf_counter()
        self.progress(0, 1)

    def progress(self, done: int, total: int) -> None:
        if sys.stdout.isatty():
            print(f"\r{self.name:<24}{done / total:>8.0%}", end="\r", flush=True)

    def finish(self, quality: str) -> None:
        print(f"{self.name:<24}{time.perf_counter() - self.began:>6.2f} s  {quality}", flush=True)


def _mean(x: Tensor) -> float:
    return x.float().nanmean().item()


def run(device: torch.device, path: Path) -> dict[str, float]:
    """Runs every stage, saves the picture at `path`, and returns the scores."""
    torch.manual_seed(0)
    stages, picture, score = _Stages(), Picture(), {}
    print(f"Middlebury's motorcycle, 741 x 500, on {device}")
    pair = stereo.load(device)
    picture.image("Left view (Middlebury 2014)", pair.colour)

    stages.start("correlation volume")
    matched, correlation, agreed = stereo.match(pair)
    score["matched"] = _mean((matched - pair.truth).abs())
    stages.finish(f"mean disparity error {score['matched']:.2f} px")
    picture.disparity(f"xcorrvol: error {score['matched']:.2f} px", matched)

    stages.start("photometric refinement")
    refined = stereo.refine(pair, matched, stages.progress)
    error = (refined - pair.truth).abs()
    score["refined"] = _mean(error)
    stages.finish(f"mean disparity error {score['refined']:.2f} px")
    picture.disparity(f"photometric_loss descended: error {score['refined']:.2f} px", refined)

    stages.start("point cloud")
    everything, truth = stereo.unproject(refined), stereo.unproject(pair.truth)
    miss = (everything - truth).norm(dim=1).nanmedian().item()
    stages.finish(f"{len(everything):,} points, median error {miss * 1000:.0f} mm")

    stages.start("sampling and gathering")
    picked = furthest_point_sample(everything[None], SAMPLES)

    def gathered(*maps: Tensor) -> Tensor:
        return gather_points(torch.stack(maps).flatten(1)[None], picked)[0].T

    points, colour = gathered(*everything.T), gathered(*pair.colour.unbind(-1))
    moved = (refined - matched).abs().log1p()
    cues = gathered(correlation, agreed.float(), stereo.residual(pair, refined), moved)
    error = gathered(error)[:, 0]
    score["gap"] = cloud.coverage(everything, points)
    score["random gap"] = cloud.coverage(
        everything, everything[torch.randperm(len(everything))[:SAMPLES]]
    )
    stages.finish(
        f"{SAMPLES:,} samples leave gaps of {score['gap'] * 1000:.0f} mm "
        f"(random ones: {score['random gap'] * 1000:.0f} mm)"
    )
    picture.cloud(f"furthest_point_sample: {SAMPLES:,} points", points, colour)

    stages.start("sparse network")
    known, wrong = error.isfinite(), error > WRONG_PIXELS
    left_half = picked[0] % refined.shape[1] < refined.shape[1] // 2
    kept = ~cloud.flag_wrong(points, cues, wrong, known & left_half, stages.progress)
    unseen = known & ~left_half
    score["all right"], score["kept right"] = (_mean(~wrong[m]) for m in (unseen, unseen & kept))
    stages.finish(
        f"on the unseen half, {score['kept right']:.0%} of kept points are right "
        f"(of all: {score['all right']:.0%}; it keeps {_mean(kept[unseen]):.0%})"
    )
    picture.cloud("SparseConv3d: the points it keeps", points[kept], colour[kept])

    stages.start("extrusion")
    volume, true_volume = cloud.to_volume(points[kept]), cloud.to_volume(truth[truth[:, 2] > 0])
    score["kept IoU"] = cloud.overlap(volume, true_volume)
    score["all IoU"] = cloud.overlap(cloud.to_volume(points), true_volume)
    stages.finish(f"volume IoU {score['kept IoU']:.2f} (from all points: {score['all IoU']:.2f})")
    picture.volume(f"extrude: IoU {score['kept IoU']:.2f}", volume)

    picture.save(path)
    print(f"Saved {path}")
    return score
