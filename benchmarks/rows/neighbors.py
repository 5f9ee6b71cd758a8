from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from benchmarks import workloads
from benchmarks.rows import Contest, Row
from benchmarks.rows._neighbor_peers import ball_peers, knn_peers, same_balls, same_neighbors
from torch_pcops import ball_query, chamfer_distance, furthest_point_sample, knn, nearest_neighbor

# Makes the queries and the points, on the CPU.
Clouds = Callable[[], tuple[Tensor, Tensor]]


def _on(device: torch.device, clouds: Clouds) -> tuple[Tensor, Tensor]:
    query, points = clouds()
    moved = points.to(device)
    return moved if query is points else query.to(device), moved


def _knn(device: torch.device, clouds: Clouds, k: int) -> Contest:
    query, points = _on(device, clouds)
    ours = partial(nearest_neighbor, query, points) if k == 1 else partial(knn, query, points, k)
    traffic = query.nbytes + points.nbytes + 12 * k * query.shape[:2].numel()
    agree = partial(same_neighbors, query, points)
    return Contest(ours, knn_peers(query, points, k), agree, traffic)


def _ball(device: torch.device, clouds: Clouds, radius: float, k: int) -> Contest:
    query, points = _on(device, clouds)
    traffic = query.nbytes + points.nbytes + 8 * k * query.shape[:2].numel()
    args = query, points, radius, k
    agree = partial(same_balls, points.shape[1])
    return Contest(partial(ball_query, *args), ball_peers(*args), agree, traffic)


def _plain_chamfer(a: Tensor, b: Tensor) -> Tensor:
    distances = torch.cdist(a, b)
    return distances.min(2).values.square().mean() + distances.min(1).values.square().mean()


def _chamfer(device: torch.device, clouds: Clouds, backward: bool) -> Contest:
    a, b = (cloud.requires_grad_(backward) for cloud in _on(device, clouds))

    def step(loss: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        value = loss(a, b)
        if backward:
            torch.autograd.grad(value, (a, b))
        return value

    contest = Contest(partial(step, chamfer_distance), bytes=a.nbytes + b.nbytes)
    if a.shape[:2].numel() * b.shape[1] <= 2**27:
        contest.peers["PyTorch"] = partial(step, _plain_chamfer)
    return contest


def _samples_of(name: str, batch: int, n: int, samples: int) -> tuple[Tensor, Tensor]:
    points = workloads.clouds(name, batch, n)
    return points.take_along_dim(furthest_point_sample(points, samples)[..., None], 1), points


def _on_itself(make: Callable[..., Tensor], *args: object) -> Clouds:
    return lambda: (cloud := make(*args), cloud)


def _twice(make: Callable[..., Tensor], *args: object) -> Clouds:
    return lambda: (make(*args), make(*args))


def _scan() -> Tensor:
    return workloads.scan("semantickitti")[None]


def _resampled(n: int) -> Tensor:
    """The scan's surfaces at any density, shuffled."""
    scan = _scan()
    return scan[:, torch.randint(scan.shape[1], (n,))] + 0.03 * torch.randn(1, n, 3)


def _shaped(shape: str, n: int) -> Tensor:
    cloud = torch.rand(1, n, 3)
    return {
        "cube": lambda: cloud,
        "sorted cube": lambda: cloud[:, cloud[0, :, 0].argsort()],
        "lattice": lambda: (cloud * 32).floor() / 32,
        "plane": lambda: cloud * torch.tensor([1, 1, 0]),
        "line": lambda: cloud * torch.tensor([1, 0, 0]),
        "equal points": lambda: torch.ones_like(cloud),
        "mostly zeros": lambda: cloud * (torch.rand(1, n, 1) < 0.3),
        "far outlier": lambda: cloud.index_fill(1, torch.tensor(n // 2), 1e9),
        "two far cubes": lambda: cloud + 1000 * torch.randint(2, (1, n, 1)),
        "half in a millimetre": lambda: torch.where(torch.rand(1, n, 1) < 0.5, cloud / 1e5, cloud),
        "offset 500,000": lambda: cloud * 20 + 500_000,
    }[shape]()


_SHAPES = (
    "cube",
    "sorted cube",
    "lattice",
    "plane",
    "line",
    "equal points",
    "mostly zeros",
    "far outlier",
    "two far cubes",
    "half in a millimetre",
    "offset 500,000",
)
_SIZES = (1, 64), (256, 64), (1, 1024), (256, 1024), (1, 4096), (64, 4096), (1, 16384), (64, 16384)


def _sweeps(device: torch.device) -> Iterator[tuple[str, Callable[[], Contest]]]:
    for n in (10**4, 10**5, 10**6, 10**7)[: 4 if device.type == "cuda" else 3]:
        yield f"kNN scaling {n:,}, k 16", partial(_knn, device, _on_itself(_resampled, n), 16)
        yield f"chamfer scaling {n:,}", partial(_chamfer, device, _twice(_resampled, n), False)
    for b, n in _SIZES:
        clouds = _twice(torch.rand, b, n, 3)
        yield f"kNN sweep {b}×{n}, k 3", partial(_knn, device, clouds, 3)
        yield f"kNN sweep {b}×{n}, k 16", partial(_knn, device, clouds, 16)
        yield f"ball query sweep {b}×{n}", partial(_ball, device, clouds, (6 / n) ** (1 / 3), 32)
    for shape in _SHAPES:
        clouds = _on_itself(_shaped, shape, 100_000)
        yield f"kNN shape {shape}, k 16", partial(_knn, device, clouds, 16)
        yield f"ball query shape {shape}", partial(_ball, device, clouds, 0.04, 32)
    for k in (64, 512):
        yield f"kNN scan on itself, k {k}", partial(_knn, device, _on_itself(_scan), k)
    few = partial(
        _knn, device, lambda: (torch.randn(1, 100, 128), torch.randn(1, 200_000, 128)), 10
    )
    yield "kNN features, 100 queries in 200,000×128, k 10", few


def _uniform(b: int, m: int, n: int, dim: int) -> tuple[Tensor, Tensor]:
    return torch.rand(b, m, dim), torch.rand(b, n, dim)


def _inside_sphere(m: int, n: int) -> tuple[Tensor, Tensor]:
    return 1e-4 * torch.rand(1, m, 3), torch.nn.functional.normalize(torch.randn(1, n, 3), dim=2)


def _far_chamfer_backward(device: torch.device, in_order: bool) -> Contest:
    """Every point has one of a few corners of the other cloud as its nearest."""
    clouds = [(torch.rand(1, 10**6, 3, device=device) + x).requires_grad_() for x in (0, 100)]
    loss = chamfer_distance(*clouds)

    def backward() -> tuple[Tensor, ...]:
        torch.use_deterministic_algorithms(in_order)
        try:
            return torch.autograd.grad(loss, clouds, retain_graph=True)
        finally:
            torch.use_deterministic_algorithms(False)

    return Contest(backward)


def _extremes(device: torch.device) -> Iterator[Row]:
    """Large k, few queries, and searches that can prune nothing."""
    shapes = [(1, 1, 10**6, 3, k) for k in (16, 50_000)] + [(1, 64, 10**6, 3, 2000)]
    shapes += [(8, 4096, 4096, 3, k) for k in (512, 2240, 2241)]
    shapes += [(8, 2048, 2048, 64, k) for k in (224, 225, 1024)]
    for b, m, n, dim, k in shapes:
        prepare = partial(_knn, device, partial(_uniform, b, m, n, dim), k)
        yield Row(f"kNN extreme {b}×{m} in {n:,}×{dim}, k {k}", prepare, extra=True)
    for m in (1, 256, 4096):
        prepare = partial(_knn, device, partial(_inside_sphere, m, 10**6), 16)
        yield Row(f"kNN extreme {m} at the centre of a sphere", prepare, extra=True)
    prepare = partial(_ball, device, partial(_uniform, 1, 4, 10**6, 3), 0.25, 50_000)
    yield Row("ball query extreme 4 in 1,000,000, k 50,000", prepare, extra=True)
    for name, in_order in [("", False), (", deterministic", True)]:
        backward = partial(_far_chamfer_backward, device, in_order)
        yield Row(
            f"chamfer extreme backward, clouds apart{name}", backward, graph=False, extra=True
        )


def rows(device: torch.device) -> Iterator[Row]:
    room = partial(_samples_of, "scannet", 8, 40000, 2048)
    lidar = partial(_samples_of, "semantickitti", 4, 16384, 4096)
    small = _on_itself(workloads.clouds, "scannet", 32, 1024)
    ball, search = partial(partial, _ball, device), partial(partial, _knn, device)
    yield Row("ball query room, r 0.2, k 64", ball(room, 0.2, 64), 0.2)
    yield Row("ball query lidar, r 0.5, k 32", ball(lidar, 0.5, 32), 0.12)
    yield Row("kNN scan on itself, k 16", search(_on_itself(_scan), 16), 0.9)
    yield Row("kNN small on itself, k 20", search(small, 20), 0.13)
    yield Row("kNN lidar on its samples, k 3", search(lambda: lidar()[::-1], 3), 0.13)
    yield Row("nearest neighbour scan", search(lambda: (_scan() + 0.05, _scan()), 1), 0.5)
    if device.type == "cuda":
        yield Row("kNN 1,000,000 points, k 16", search(_on_itself(_resampled, 10**6), 16), 10)
    yield Row("kNN features 32×1024×64, k 20", search(_on_itself(torch.randn, 32, 1024, 64), 20))
    shapes = _twice(torch.rand, 32, 2048, 3)
    yield Row("chamfer 32×2048", partial(_chamfer, device, shapes, False))
    yield Row("chamfer 32×2048 and backward", partial(_chamfer, device, shapes, True), graph=False)
    for name, prepare in _sweeps(device):
        yield Row(name, prepare, extra=True)
    yield from _extremes(device)
