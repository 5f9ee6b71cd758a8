"""Exported ONNX models give our results in ONNX Runtime, on inputs of other sizes."""

import functools
import io
import math

import onnxruntime
import pytest
import torch
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument

import torch_pcops as pc
from tests.suite.table import CASES, as_tuple, assert_same, each_case, make_inputs
from tests.support import assert_equal, assert_rounded
from torch_pcops.compat import gather_points_ext, mmcv_ops, pointops, torch_scatter
from torch_pcops.compat.pointnet2_ops import pointnet2_modules, pointnet2_utils

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore"),
    pytest.mark.xdist_group("onnx"),
]

EXPORTED = (
    *("furthest_point_sample", "ball_query", "knn", "nearest_neighbor", "chamfer_distance"),
    *("gather_", "group_", "interpolate_", "segment_", "legacy_sample", "legacy_ball_query"),
)


class Calling(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *tensors):
        return self.function(*tensors)


def nodes(graph):
    for node in graph.node:
        yield node
        yield from (inner for attribute in node.attribute for inner in nodes(attribute.g))


def export(function, *examples):
    """`function` as ONNX Runtime runs it. Every size that may vary does."""
    shapes = tuple(dict.fromkeys(range(x.dim()), torch.export.Dim.AUTO) for x in examples)
    program = torch.onnx.export(
        Calling(function).eval(), examples, dynamic_shapes=(shapes,), verbose=False
    )
    return runner(program)


def runner(program):
    model = program.model_proto
    assert {node.domain for node in nodes(model.graph)} == {""}
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)

    def run(*tensors):
        feeds = {x.name: t.numpy() for x, t in zip(session.get_inputs(), tensors, strict=True)}
        return [torch.from_numpy(x) for x in session.run(None, feeds)]

    return run


def assert_matches(run, function, *inputs):
    for actual, wanted in zip(run(*inputs), as_tuple(function(*inputs)), strict=True):
        if wanted.is_floating_point():
            assert actual.dtype == wanted.dtype
            assert_rounded(actual, wanted, 16)
        else:
            assert_equal(actual, wanted)


def is_exported(case):
    # That case's number of samples is a constant, and so `sample_ptr` has a test of its own below.
    return case.name.startswith(EXPORTED) and case.name != "furthest_point_sample_packed_counts"


@pytest.fixture(scope="module")
def table_results():
    """Each row's results in ONNX Runtime and in PyTorch. One model holds all, to save time."""
    cases = list(filter(is_exported, CASES))
    torch.manual_seed(0)
    examples, others = ([make_inputs(case, n, "cpu") for case in cases] for n in (12, 7))

    def tensors(calls):
        return [x for inputs in calls for x in inputs.values() if torch.is_tensor(x)]

    def each(*flat):
        given = iter(flat)
        calls = (
            {k: next(given) if torch.is_tensor(v) else v for k, v in x.items()} for x in examples
        )
        return [
            as_tuple(case.function(**inputs)) for case, inputs in zip(cases, calls, strict=True)
        ]

    results = iter(export(each, *tensors(examples))(*tensors(others)))
    return {
        case.name: ([next(results) for _ in expected], expected)
        for case, expected in zip(cases, each(*tensors(others)), strict=True)
    }


@each_case(is_exported)
def test_an_op_gives_its_results_at_another_size(table_results, case):
    assert_same(case, *table_results[case.name])


def padded_searches(query, points, lengths, starts):
    return (
        *pc.knn(query, points, 9, lengths=lengths),
        pc.ball_query(query, points, 0.5, 6, min_radius=0.25, lengths=lengths),
        pc.furthest_point_sample(points, 40, lengths=lengths, start=starts),
        pointnet2_utils.furthest_point_sample(points, 40),
        pointnet2_utils.ball_query(0.5, 6, points, query),
        *pointnet2_utils.three_nn(query, points),
        mmcv_ops.furthest_point_sample(points, 40),
        mmcv_ops.knn(5, points, query),
        pc.chamfer_distance(query, points, b_lengths=lengths, reduction="none"),
    )


@functools.cache
def exported_padded_searches():
    clouds = torch.rand(2, 20, 3), torch.rand(2, 50, 3)
    return export(padded_searches, *clouds, torch.tensor([50, 9]), torch.tensor([[1, 2]] * 2))


def spoiled(cloud, *values):
    for value in values:
        cloud = cloud.where(torch.rand(cloud.shape) > 0.03, value)
    return cloud


CLOUDS = {
    "lattice": lambda n: torch.randint(-3, 4, (3, n, 3)) / 4,
    "identical": lambda n: torch.ones(3, n, 3),
    "near_origin": lambda n: torch.randn(3, n, 3) / 50,
    # Distances from the centre differ in their last bits alone, so rounding decides their order.
    "sphere": lambda n: spoiled(torch.nn.functional.normalize(torch.randn(3, n, 3), dim=2) / 2, 0),
    "nan": lambda n: spoiled(torch.rand(3, n, 3), math.nan),
    "infinite": lambda n: spoiled(torch.rand(3, n, 3), math.inf, -math.inf, 1e30),
}


@pytest.mark.parametrize("size", [1, 4, 33, 700, 2100])
@pytest.mark.parametrize("kind", CLOUDS)
def test_hard_clouds_give_the_same_indices(kind, size):
    query, points = CLOUDS[kind](65), CLOUDS[kind](size)
    query[:, 0] = 0
    lengths, starts = (
        torch.tensor([size, size // 2, 0]),
        torch.tensor([[-1, size - 1], [-1, -1], [0, 1]]),
    )
    assert_matches(exported_padded_searches(), padded_searches, query, points, lengths, starts)


def packed_searches(points, ptr, sample_ptr):
    chosen = pc.furthest_point_sample(points, 12, ptr=ptr, sample_ptr=sample_ptr)
    centres = pc.gather_rows(points, chosen)
    return (
        chosen,
        pc.furthest_point_sample(points, 5, ptr=ptr),
        *pc.knn(centres, points, 4, query_ptr=sample_ptr, ptr=ptr),
        pc.chamfer_distance(centres, points, a_ptr=sample_ptr, b_ptr=ptr, reduction="none"),
    )


@functools.cache
def exported_packed_searches():
    return export(
        packed_searches, torch.rand(30, 3), torch.tensor([0, 9, 30]), torch.tensor([0, 4, 12])
    )


@pytest.mark.parametrize(
    ("ptr", "sample_ptr"),
    [([0, 90], [0, 12]), ([0, 0, 2, 80, 80, 90], [0, 2, 6, 10, 10, 12]), ([0, 0], [0, 12])],
)
def test_packed_clouds_may_be_empty_or_run_out(ptr, sample_ptr):
    inputs = CLOUDS["nan"](ptr[-1])[0], torch.tensor(ptr), torch.tensor(sample_ptr)
    assert_matches(exported_packed_searches(), packed_searches, *inputs)


def segments(feats, index):
    reduced = (
        pc.segment_reduce(x, index, size=6, reduce=reduce)
        for x in (feats, feats.half(), (feats.nan_to_num(0, 0, 0) * 9).int())
        for reduce in ("sum", "mean", "min", "max")
    )
    largest = torch_scatter.scatter_max(feats, index.clamp(min=0), 0, dim_size=6)
    return *reduced, *largest, pc.segment_softmax(feats, index, size=6)


@functools.cache
def exported_segments():
    return export(segments, torch.rand(9, 4), torch.randint(6, (9,)))


@pytest.mark.parametrize("rows", [0, 1, 60])
def test_non_finite_values_stay_in_their_segments(rows):
    feats = spoiled(torch.randn(rows, 16), math.nan, math.inf, -math.inf)
    assert_matches(exported_segments(), segments, feats, torch.randint(-1, 5, (rows,)))


@pytest.mark.parametrize(
    ("model", "inputs"),
    [
        (exported_segments, [(3, 4), [0, 6, 1]]),
        (exported_segments, [(3, 4), [0, -2, 1]]),
        (exported_packed_searches, [(9, 3), [0, 5, 8], [0, 4, 12]]),
        (exported_packed_searches, [(9, 3), [1, 5, 9], [0, 4, 12]]),
        (exported_packed_searches, [(9, 3), [0, 5, 4, 9], [0, 4, 4, 12]]),
        (exported_packed_searches, [(9, 3), [0, 5, 9], [0, 4, 11]]),
        (exported_packed_searches, [(9, 4), [0, 5, 9], [0, 4, 12]]),
        (exported_padded_searches, [(1, 2, 3), (1, 5, 3), [6], [[0, 1]]]),
        (exported_padded_searches, [(1, 2, 3), (1, 5, 3), [4], [[0, 4]]]),
        (exported_padded_searches, [(1, 2, 3), (1, 5, 3), [4], [[1, 1]]]),
    ],
)
def test_bad_values_stop_the_runtime(model, inputs):
    with pytest.raises((Fail, InvalidArgument)):
        model()(*(torch.rand(x) if isinstance(x, tuple) else torch.tensor(x) for x in inputs))


class OldSegmenter(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.down = pointnet2_modules.PointnetSAModuleMSG(32, [0.2, 0.4], [8, 16], [[2, 8], [2, 8]])
        self.top = pointnet2_modules.PointnetSAModule([16, 12])
        self.up = pointnet2_modules.PointnetFPModule([18, 5])

    def forward(self, xyz, features):
        centres, coarse = self.down(xyz, features)
        return self.up(xyz, centres, features, coarse), self.top(centres, coarse)[1]


NETWORKS = {
    "classifier": lambda: pc.models.PointNet2Classifier(in_channels=2, num_classes=5),
    "segmenter": lambda: pc.models.PointNet2Segmenter(in_channels=2, num_classes=5),
    "pointnet2_ops": OldSegmenter,
}


@pytest.mark.parametrize("name", NETWORKS)
def test_a_network_runs_on_other_clouds(name):
    def inputs(batch, size):
        return torch.rand(batch, size, 3), torch.randn(batch, 2, size)

    model = NETWORKS[name]()
    model(*inputs(2, 1100))  # gives the norms statistics
    shapes = {0: "batch", 1: "size"}, {0: "batch", 2: "size"}
    run = runner(
        torch.onnx.export(model.eval(), inputs(2, 1100), dynamic_shapes=shapes, verbose=False)
    )
    for batch, size in (1, 1500), (3, 200):
        clouds = inputs(batch, size)
        torch.testing.assert_close(run(*clouds), as_tuple(model(*clouds)), rtol=1e-4, atol=1e-5)


def test_a_stored_program_exports():
    points = torch.rand(2, 30, 3)
    program = torch.export.export(Calling(lambda x: pc.knn(x, x, 3)), (points,))
    run = runner(torch.onnx.export(program, verbose=False))
    assert_matches(run, lambda x: pc.knn(x, x, 3), torch.rand(2, 30, 3))


def test_pointops_interpolates_coincident_points():
    def interpolated(xyz, feats, ends):
        return pointops.interpolation(xyz, xyz, feats, ends, ends)

    inputs = torch.rand(30, 3), torch.rand(30, 4), torch.tensor([10, 30])
    run = runner(torch.onnx.export(Calling(interpolated).eval(), inputs, verbose=False))
    assert_matches(run, interpolated, *inputs)


def filled(points, idx):
    gather_points_ext.gather_points_wrapper(1, 1, 3, 1, points, idx, out := torch.empty(1, 1, 1))
    return out


@pytest.mark.parametrize(
    ("name", "function", "inputs"),
    [
        ("box_iou", pc.boxes.iou, (torch.rand(3, 7), torch.rand(2, 7))),
        ("xcorrvol", lambda x: pc.xcorrvol(x, x, 2, 3), (torch.rand(1, 1, 6, 6),)),
        ("batch_statistics", pc.nn.SetAbstraction(0, [4]), (torch.rand(2, 9, 3),)),
        ("gather_points", filled, (torch.ones(1, 1, 3), torch.zeros(1, 1, dtype=torch.int32))),
    ],
)
def test_other_ops_are_refused_by_name(name, function, inputs):
    with pytest.raises(torch.onnx.OnnxExporterError, match=name):
        torch.onnx.export(Calling(function), inputs, verbose=False)


def test_the_torchscript_exporter_refuses_to_fill_a_buffer():
    inputs = torch.ones(1, 1, 3), torch.zeros(1, 1, dtype=torch.int32)
    with pytest.raises(NotImplementedError, match="cannot be exported to ONNX"):
        torch.onnx.export(Calling(filled), inputs, io.BytesIO(), dynamo=False)
