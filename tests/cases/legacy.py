"""The drop-ins that have operators of their own. tests/compat has the rest."""

import torch

from tests.cases import Case
from tests.compat import references
from tests.support import REALS
from torch_pcops.compat.pointnet2_ops import pointnet2_utils
from torch_pcops.compat.torchsparse.nn import functional


def cloud(n):
    return torch.randint(-4, 5, (2, n, 3)).double() / 4


def integers(low, high, *shape):
    return torch.randint(low, high, shape, dtype=torch.int32)


CASES = [
    Case(
        "legacy_sample",
        pointnet2_utils.furthest_point_sample,
        lambda n: {"xyz": cloud(n), "npoint": 5},
        lambda xyz, npoint: references.sample(xyz, npoint, 512, True),
        dtypes=tuple(REALS),
    ),
    Case(
        "legacy_ball_query",
        pointnet2_utils.ball_query,
        lambda n: {"radius": 0.75, "nsample": 4, "xyz": cloud(n), "new_xyz": cloud(n + 1)},
        lambda radius, nsample, xyz, new_xyz: references.balls(new_xyz, xyz, 0, radius, nsample),
        dtypes=tuple(REALS),
    ),
    Case(
        "legacy_hash",
        functional.sphash,
        lambda n: {"coords": integers(-9, 9, n, 4), "offsets": integers(-1, 2, 5, 3)},
        references.hashes,
        dtypes=(torch.float32,),
    ),
    Case(
        "legacy_voxelize",
        functional.spvoxelize,
        lambda n: {
            "feats": torch.randn(2 * n, 5, dtype=torch.float64),
            "coords": integers(-1, n, 2 * n),
            "counts": integers(1, 4, n),
        },
        lambda feats, coords, counts: references.voxelize(feats, coords, counts),
        ("feats",),
        double_backward=True,
    ),
]
