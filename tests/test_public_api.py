"""The names that a release freezes. To add to them: python -m tests.test_public_api."""

import inspect
from pathlib import Path

import torch

import torch_pcops
from tests.support import all_modules
from torch_pcops import models, nn, sparse

FROZEN = Path(__file__).with_name("public_api.txt")

MODULES = {
    "SparseConv3d": lambda: nn.SparseConv3d(2, 3, bias=True),
    "SparseBatchNorm": lambda: nn.SparseBatchNorm(2),
    "SparsePointwise": lambda: nn.SparsePointwise(torch.nn.Linear(2, 3)),
    "SparseResUNet42": lambda: models.SparseResUNet42(4, 5),
    "fused SparseResUNet42": lambda: nn.fuse_for_inference(models.SparseResUNet42(4, 5)),
    "PointNet2Classifier": lambda: models.PointNet2Classifier(2, 5),
    "PointNet2Segmenter": lambda: models.PointNet2Segmenter(2, 5),
}


def signature(function):
    """Empty for a property, and for a constructor that is PyTorch's and so changes with it."""
    own = function.__init__ if inspect.isclass(function) else function
    if not inspect.isfunction(own) or own.__module__.startswith("torch."):
        return ""
    found = inspect.signature(function)
    bare = [p.replace(annotation=p.empty) for p in found.parameters.values()]
    return str(found.replace(parameters=bare, return_annotation=found.empty))


def class_lines(name, cls):
    if issubclass(cls, torch.autograd.Function):
        yield f"{name}.forward{signature(cls.forward)}"
        return
    yield name + signature(cls)
    for base in cls.__mro__:
        members = vars(base) if base.__module__.startswith("torch_pcops") else ()
        for member in members:
            if not member.startswith("_") and member != "extra_repr":
                yield f"{name}.{member}{signature(getattr(cls, member))}"


def state_lines(name, module):
    """One line for each submodule that holds state."""
    owners = {}
    for key, value in module.state_dict().items():
        owner, _, leaf = key.rpartition(".")
        owners.setdefault(owner, []).append(f"{leaf}{list(value.shape)}")
    for owner, leaves in owners.items():
        yield f"state of {name}/{owner}: {' '.join(leaves)}"


def drop_in_lines(module):
    """Helpers that a drop-in imports are not part of it, so only its own definitions are listed."""
    for name, value in vars(module).items():
        if not name.startswith("_") and getattr(value, "__module__", None) == module.__name__:
            is_function = inspect.isclass(value) and issubclass(value, torch.autograd.Function)
            yield f"{module.__name__}.{name}{signature(value.forward if is_function else value)}"


def surface():
    for module in (torch_pcops, sparse, nn, models):
        for name, value in vars(module).items():
            if name.startswith("_") or inspect.ismodule(value):
                continue
            if inspect.isclass(value):
                yield from class_lines(f"{module.__name__}.{name}", value)
            else:
                yield f"{module.__name__}.{name}{signature(value)}"
    yield f"torch_pcops.compat.install{signature(torch_pcops.compat.install)}"
    for module in all_modules():  # the drop-ins, which also register operators
        if ".compat." in module.__name__ and "._" not in module.__name__.removesuffix("._ext"):
            yield from drop_in_lines(module)
    for schema in torch._C._jit_get_all_schemas():
        if schema.name.startswith("torch_pcops::"):
            yield str(schema)
    for name, build in MODULES.items():
        yield from state_lines(name, build())


def test_public_surface_is_the_frozen_one():
    assert sorted(set(surface())) == FROZEN.read_text("utf-8").splitlines()


if __name__ == "__main__":
    FROZEN.write_text("".join(f"{line}\n" for line in sorted(set(surface()))), "utf-8")
