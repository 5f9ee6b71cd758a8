"""Lists the public surface, one line for each name, signature, attribute, schema and state key."""

import ast
import importlib
import inspect
import re

import torch

import torch_pcops
from tests.support import all_modules
from torch_pcops import models, nn

INHERITED = "__init__", "__new__", "extra_repr"  # listed as the class itself, or not ours
MODULES = {
    "SparseConv3d": lambda: nn.SparseConv3d(2, 3, bias=True),
    "SparseBatchNorm": lambda: nn.SparseBatchNorm(2),
    "SparsePointwise": lambda: nn.SparsePointwise(torch.nn.Linear(2, 3)),
    "SparseResUNet42": lambda: models.SparseResUNet42(4, 5),
    "fused SparseResUNet42": lambda: nn.fuse_for_inference(models.SparseResUNet42(4, 5)),
    "PointNet2Classifier": lambda: models.PointNet2Classifier(2, 5),
    "PointNet2Segmenter": lambda: models.PointNet2Segmenter(2, 5),
}


def is_public(name):
    """The originals' compiled modules are public, whatever their names suggest."""
    return not name.startswith("_") or name in ("_ext", "_C", "__version__")


def offered_names(module):
    """What a module defines, assigns or re-exports. A plain import, without `as`, is a helper."""
    yield from getattr(module, "__all__", ())
    for node in ast.parse(inspect.getsource(module)).body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            names = (name for name in ast.walk(node) if isinstance(name, ast.Name))
            yield from (name.id for name in names if isinstance(name.ctx, ast.Store))
        elif isinstance(node, ast.ImportFrom) and node.names[0].name == "*":
            yield from offered_names(importlib.import_module(node.module))
        elif isinstance(node, ast.ImportFrom):
            yield from (alias.asname for alias in node.names if alias.asname)


def public_objects():
    """Every public name, in full, and its value."""
    modules = [m for m in all_modules() if all(map(is_public, m.__name__.split(".")))]
    return {
        f"{module.__name__}.{name}": getattr(module, name)
        for module in (torch_pcops, *modules)
        for name in offered_names(module)
        if is_public(name) and hasattr(module, name)
    }


def signature(function):
    """Empty for a property, and for a constructor that changes with PyTorch or with Python."""
    if inspect.ismethod(function) and issubclass(function.__self__, torch.autograd.Function):
        function = function.__self__.forward
    own = function.__init__ if inspect.isclass(function) else function
    if not inspect.isfunction(own) or own.__module__.split(".")[0] in ("torch", "enum"):
        return ""
    found = inspect.signature(function)
    bare = [p.replace(annotation=p.empty) for p in found.parameters.values()]
    text = str(found.replace(parameters=bare, return_annotation=found.empty))
    return re.sub(r" at 0x\w+>", ">", text)  # a function as a default shows its address


def class_lines(name, cls):
    if issubclass(cls, torch.autograd.Function):
        yield f"{name}.forward{signature(cls.forward)}"
        return
    yield name + signature(cls)
    for base in cls.__mro__:
        if not base.__module__.startswith("torch_pcops"):
            continue
        for member, value in vars(base).items():
            operator = member.startswith("__") and inspect.isfunction(value)
            if (operator or is_public(member)) and member not in INHERITED:
                yield f"{name}.{member}{signature(getattr(cls, member))}"
        defined = next((v for v in vars(base).values() if inspect.isfunction(v)), None)
        if defined:
            yield from attribute_lines(name, base, inspect.getmodule(defined))


def attribute_lines(name, cls, module):
    """What the methods of `cls`, which `module` defines, assign to `self`."""
    classes = [c for c in ast.parse(inspect.getsource(module)).body if isinstance(c, ast.ClassDef)]
    for node in (n for c in classes if c.name == cls.__name__ for n in ast.walk(c)):
        stored = isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
        if stored and getattr(node.value, "id", None) == "self" and is_public(node.attr):
            yield f"{name}.{node.attr}"


def state_lines(name, module):
    """One line for each submodule that holds state."""
    owners = {}
    for key, value in module.state_dict().items():
        owner, _, leaf = key.rpartition(".")
        owners.setdefault(owner, []).append(f"{leaf}{list(value.shape)}")
    for owner, leaves in owners.items():
        yield f"state of {name}/{owner}: {' '.join(leaves)}"


def surface():
    lines = set()
    for name, value in public_objects().items():
        lines.update(
            class_lines(name, value) if inspect.isclass(value) else [name + signature(value)]
        )
    schemas = torch._C._jit_get_all_schemas()
    lines.update(str(schema) for schema in schemas if schema.name.startswith("torch_pcops::"))
    for name, build in MODULES.items():
        lines.update(state_lines(name, build()))
    return sorted(lines)


def as_text(lines):
    return "".join(f"{line}\n" for line in lines)
