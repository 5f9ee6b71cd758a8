"""Every op from several threads and in loader workers."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.suite.table import CASES, assert_same, each_case, evaluate, make_inputs


def seeded_results(index):
    torch.manual_seed(index)
    return evaluate(CASES[index].function, make_inputs(CASES[index], 20, "cpu"))


class EveryOp(torch.utils.data.Dataset):
    def __len__(self):
        return len(CASES)

    def __getitem__(self, index):
        return seeded_results(index), torch.cuda.is_initialized()


@pytest.mark.slow
@pytest.mark.parametrize("start", ["fork", "spawn"])
@pytest.mark.filterwarnings("ignore:.*fork", "ignore:This DataLoader will create")
def test_loader_workers_after_the_parent_has_run(start):
    expected = [seeded_results(index) for index in range(len(CASES))]
    loader = torch.utils.data.DataLoader(
        EveryOp(), batch_size=None, num_workers=2, multiprocessing_context=start, timeout=300
    )
    for case, (results, touched_cuda), wanted in zip(CASES, loader, expected, strict=True):
        assert_same(case, results, wanted)
        assert not touched_cuda


@each_case()
def test_python_threads(device, case):
    batches = [make_inputs(case, 20 + i, device, grad=True) for i in range(8)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda inputs: evaluate(case.function, inputs), batches))
    for result, inputs in zip(results, batches, strict=True):
        assert_same(case, result, evaluate(case.function, inputs))
