"""Pointcept's pointgroup_ops."""

import itertools

import pytest
import torch

from tests.support import assert_equal
from torch_pcops.compat import pointgroup_ops, pointgroup_ops_cuda


def ints(*values, device="cpu"):
    return torch.tensor(values, dtype=torch.int32, device=device)


@pytest.mark.parametrize("guess", [1, 300])
def test_balls_are_listed_whole_up_to_a_thousand(device, guess):
    xyz = torch.cat([torch.zeros(1003, 3), torch.randint(5, (197, 3)) + 1.0]).to(device)
    batch = (torch.arange(1200, device=device) >= 1150).int()
    inputs = xyz, batch, ints(0, 1150, 1200, device=device)
    idx, start_len = pointgroup_ops.ballquery_batch_p(*inputs, 3.0, guess)
    near = ((xyz[:, None] - xyz).square().sum(2) < 9) & (batch[:, None] == batch)
    near &= near.cumsum(1) <= 1000
    assert_equal(start_len[:, 1], near.sum(1).int())
    lists = torch.cat([idx[first : first + count] for first, count in start_len.tolist()])
    assert_equal(lists, near.nonzero()[:, 1].int())

    short, spans = idx.new_empty(1200 * guess), torch.empty_like(start_len)
    assert pointgroup_ops_cuda.ballquery_batch_p(*inputs, short, spans, 1200, guess, 3.0) == len(
        idx
    )
    assert_equal((short, spans), (idx[: len(short)], start_len))


def test_clusters_are_listed_breadth_first():
    neighbors = [[3, 5], [2], [1], [0, 4], [3], [0, 6, 7], [5], [5, 8], [7]]
    labels, counts = ints(1, 2, 2, 1, 1, 1, 1, 0, 1), ints(*map(len, neighbors))
    inputs = (
        labels,
        ints(*itertools.chain(*neighbors)),
        torch.stack([counts.cumsum(0).int() - counts, counts], 1),
    )
    members, ptr = labels.new(), labels.new()
    pointgroup_ops_cuda.bfs_cluster(*inputs, members, ptr, 9, 2)
    assert_equal(members.T, ints([0, 0, 0, 0, 0, 1, 1], [0, 3, 5, 4, 6, 1, 2]))
    assert_equal(ptr, ints(0, 5, 7))
    assert_equal(pointgroup_ops.bfs_cluster(*inputs, 6), (members[:0], ptr[:1]))
    for bad in (labels, inputs[1] + 1, inputs[2]), (labels, inputs[1][:-1], inputs[2]):
        with pytest.raises(IndexError):
            pointgroup_ops.bfs_cluster(*bad, 2)


def test_instances(device):
    xs = torch.tensor([0, 1, 2, 10, 11, 20, 21, 22, 30, 31, 32.0], device=device)
    labels = torch.tensor([1, 1, 1, 1, 1, 0, 0, 0, 2, 2, 2], device=device)
    scores = torch.nn.functional.one_hot(labels) * (xs[:, None] + 1)
    clustering = pointgroup_ops.Clustering([5], ints(5, 6, 7, device=device), 1.5, 4, 2, 2)
    found = clustering.get_instances(xs[:, None] * torch.eye(3, device=device)[0], scores)
    summary = [
        (x["conf"], x["label_id"], x["pred_mask"].nonzero()[0].tolist()) for x in found.values()
    ]
    assert summary == [(3, 6, [0, 1, 2]), (33, 7, [8, 9, 10])]
    assert clustering.get_instances(torch.zeros(3, 3, device=device), scores[5:8]) == {}


def test_batches_must_agree_with_their_offsets():
    with pytest.raises(ValueError, match="batch_idxs"):
        pointgroup_ops.ballquery_batch_p(torch.zeros(3, 3), ints(0, 1, 0), ints(0, 2, 3), 1.0, 5)
    with pytest.raises(ValueError, match="batch_offsets"):
        pointgroup_ops.ballquery_batch_p(torch.zeros(3, 3), ints(0, 0, 0), ints(0, 4), 1.0, 5)
