"""A raw operator skips the dispatcher only where that changes nothing."""

import pytest
import torch

from torch_pcops import gather_rows


def test_lazy_tensors_are_not_read_as_memory(device):
    idx = torch.zeros(1, 1, dtype=torch.int64, device=device)
    negated = torch.tensor([[1 + 2j]], device=device).conj().imag
    assert negated.is_neg() and gather_rows(negated, idx).item() == -2
    zeros = torch._efficientzerotensor(2, 3, device=device)
    for lazy in zeros, zeros[1:]:
        with pytest.raises(ValueError, match="feats must be dense"):
            gather_rows(lazy, idx)


def test_meta_tensors_are_not_read():
    feats, idx = torch.empty(5, 3, device="meta"), torch.zeros(2, 4, dtype=torch.int64)
    assert gather_rows(feats, idx.to("meta")).shape == (2, 4, 3)
    with pytest.raises(ValueError, match="one device"):
        gather_rows(feats, idx)


def test_the_profiler_sees_the_call():
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        gather_rows(torch.ones(5, 3), torch.zeros(2, 4, dtype=torch.int64))
    assert "torch_pcops_raw::gather_rows" in {event.name for event in profile.events()}
