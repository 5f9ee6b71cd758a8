"""Calls go down only, and drop-ins keep to the engine's deliberate names."""

import ast
import re
from pathlib import Path

import torch_pcops

PACKAGE = Path(torch_pcops.__file__).parent
CSRC = Path(__file__).parents[2] / "csrc"

# Each part of the package may import those before it.
PARTS = ["_settings", "_core", "_ops", "_onnx", "boxes", "sparse", "nn", "models", "compat"]

# The folders of csrc that each may include. Formulas take their types from either device.
INCLUDES = {
    "pcops": {"pcops"},
    "common": {"pcops", "common"},
    "cpu": {"pcops", "common", "cpu"},
    "cuda": {"pcops", "common", "cuda"},
    "api": {"pcops", "common", "api"},
    "binding": {"pcops", "common", "binding"},
    "python": {"pcops", "binding", "python"},
}
EXCEPTIONS = {"common/generic.h", "common/rows/batch_norm.h", "pcops/former_names.h"}


def imports(part):
    """Each file of a part, with every name that it imports from the package, in full."""
    for file in (PACKAGE / part).rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text("utf-8"))):
            if isinstance(node, ast.ImportFrom) and (node.module or "").startswith("torch_pcops"):
                yield from ((file, f"{node.module}.{x.name}".split(".")[1:]) for x in node.names)


def native_files():
    return [file for folder in INCLUDES for file in (CSRC / folder).rglob("*.*")]


def test_python_imports_go_down():
    upwards = [
        (file.name, name)
        for level, part in enumerate(PARTS)
        for file, name in imports(part)
        if name[0] not in PARTS[: level + 1]
    ]
    assert upwards == []


def test_drop_ins_use_no_underscored_part():
    found = [(file.name, name) for file, name in imports("compat") if name[0] != "compat"]
    assert len(found) > 30
    for file, (part, *rest) in found:
        private = [word for word in rest if word.startswith("_")]
        assert private in ([], ["_engine"] * (part == "sparse")), (file, part, rest)
    source = "".join(file.read_text("utf-8") for file in (PACKAGE / "compat").rglob("*.py"))
    assert re.findall(r"\.(?:_level|_on|_other|_own|_pairs|_plan)\b", source) == []


def test_native_includes_go_down_and_leave_the_drop_ins_out():
    wrong = []
    for file in native_files():
        name = file.relative_to(CSRC)
        for included in re.findall(r'#include "(.*)"', file.read_text("utf-8")):
            upwards = included.split("/")[0] not in INCLUDES[name.parts[0]]
            foreign = "compat" not in name.parts and re.search("compat/|former_names", included)
            if (upwards or foreign) and str(name) not in EXCEPTIONS:
                wrong.append((str(name), included))
    assert wrong == []


def test_every_source_file_opens_with_its_job():
    files = [*native_files(), *PACKAGE.rglob("*.py")]
    opening = re.compile(r'(// |""")(?!Variants)\S')
    assert [file for file in files if not opening.match(file.read_text("utf-8"))] == []
