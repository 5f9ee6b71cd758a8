"""The import hook that serves the old module names.

`site/sitecustomize.py` loads this file on its own while an interpreter starts, so it may import
only the standard library.
"""

import collections.abc
import importlib
import importlib.util
import re
import sys
from collections.abc import Iterable, Sequence
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType

_HOME = "torch_pcops.compat."

# Compiled modules, which a repository may also expect inside a package of its own.
_EXTENSIONS = {
    "ball_query_ext",
    "chamfer",
    "ext_cpu",
    "ext_cuda",
    "extrude_tensor_ext",
    "furthest_point_sample_ext",
    "gather_points_ext",
    "group_points_ext",
    "interpolate_ext",
    "knn_ext",
    "pointnet2_batch_cuda",
    "pointnet2_cuda",
    "torchsparse_backend",
    "torchsparse_cuda",
}
_COMMON_WORDS = {"chamfer", "ext_cpu", "ext_cuda"}
_PACKAGES = {"knn_cuda", "pointnet2_ops", "torchsparse"}
# Compiled modules that only their package's name identifies.
_MEMBERS = {
    "pointnet2._ext": "pointnet2_ops._ext",
    "pointnet2_ops._ext": "pointnet2_ops._ext",
    "torchsparse.backend": "torchsparse.backend",
}
NAMES = _EXTENSIONS | _PACKAGES | set(_MEMBERS)

# Files of the originals whose contents live in the package above them here.
_FOLDED = {
    "torchsparse.nn.functional": {"activation", "count", "crop", "devoxelize", "downsample"}
    | {"hash", "pooling", "query", "voxelize"},
    "torchsparse.nn.modules": {"activation", "crop", "norm", "pooling"},
    "torchsparse.nn.utils": {"apply", "kernel"},
    "torchsparse.utils": {"utils"},
    "torchsparse": {"version"},
    "pointnet2_ops": {"_version"},
}


class _Alias:
    """A loader that puts one of our modules under an old name. Both names give one object."""

    def __init__(self, target: str) -> None:
        self.target = _HOME + target

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(self.target)


def _alias(name: str, target: str) -> ModuleSpec:
    return ModuleSpec(name, _Alias(target), origin=_HOME + target)  # type: ignore[arg-type]


def _inside_ours(name: str, package: str, leaf: str) -> ModuleSpec | None:
    """The spec of `name`, whose parent is an alias of our `package`."""
    if leaf in _FOLDED.get(package, ()):
        return _alias(name, package)
    target = f"{package}.{leaf}"
    return _alias(name, target) if importlib.util.find_spec(_HOME + target) else None


def _is_unbuilt_source(spec: ModuleSpec) -> bool:
    """Python takes any folder for a package, even one that only holds an extension's sources."""
    folders = [Path(folder) for folder in spec.submodule_search_locations or ()]
    return spec.origin is None and all(
        (folder / "setup.py").exists() or not any(folder.rglob("*.py")) for folder in folders
    )


def _package_means_ours(folders: Sequence[str], leaf: str) -> bool:
    """Whether a package that lacks `leaf` means the module that we know by that name."""
    files = [file for folder in folders for file in Path(folder).glob("*.py") if file.is_file()]
    source = "\n".join(file.read_text(errors="replace") for file in files)
    called = re.findall(rf"\b{leaf}\.(\w+)\(", source) + re.findall(
        rf"\.{leaf} import \(?\s*(\w+)", source
    )
    if called:
        ours = importlib.import_module(_HOME + leaf)
        return any(hasattr(ours, function) for function in called)
    return leaf not in _COMMON_WORDS or bool(re.search(rf"\bimport\b.*\b{leaf}\b", source))


class _Finder:
    def __init__(self) -> None:
        self.override: set[str] = set()

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name.startswith(_HOME):
            return None
        parent, _, leaf = name.rpartition(".")
        parent_name = getattr(sys.modules.get(parent), "__name__", "")
        if parent_name.startswith(_HOME):
            return _inside_ours(name, parent_name.removeprefix(_HOME), leaf)
        if name == "torchsparse.utils":
            # Up to 1.2, torchsparse's own package imports this name, which Python 3.10 removed.
            vars(collections).setdefault("Sequence", collections.abc.Sequence)
        if name == "pointnet2":  # VoteNet installs a package that holds nothing but `_ext`
            return self._elsewhere(name, path) or ModuleSpec(name, None, is_package=True)

        known = leaf if leaf in _EXTENSIONS else ".".join(name.split(".")[-2:])
        if known not in NAMES:
            return None
        if known not in self.override:
            theirs = self._elsewhere(name, path)
            if theirs is not None and not _is_unbuilt_source(theirs):
                return theirs
        if path is not None and known in _EXTENSIONS and not _package_means_ours(path, leaf):
            return None
        return _alias(name, _MEMBERS.get(known, known))

    def _elsewhere(self, name: str, path: Sequence[str] | None) -> ModuleSpec | None:
        # Only later finders: an earlier one may be a hook that is itself asking the rest.
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (finder.find_spec(name, path) for finder in later if hasattr(finder, "find_spec"))
        return next((spec for spec in specs if spec is not None), None)


_FINDER = _Finder()


def install(*, override: Iterable[str] = ()) -> None:
    """Makes the original extensions' names importable. Nothing is loaded until it is imported.

    A module that Python can find by itself always wins, be it the original or an unrelated one of
    the same name. Calling this again is harmless.

    Args:
        override: names to serve even where Python finds such a module, for an original that is
            installed but does not load. It has no effect on a module already imported.

    Example:
        >>> install()
        >>> from pointnet2_ops import pointnet2_utils
    """
    names = {override} if isinstance(override, str) else set(override)
    if unknown := names - NAMES:
        raise ValueError(f"override must name some of {sorted(NAMES)}, got {sorted(unknown)}")
    _FINDER.override |= names
    if _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)
