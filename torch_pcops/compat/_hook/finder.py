"""The import hook that serves the old module names.

`site/sitecustomize.py` loads this file and upstreams.py on their own while an interpreter starts,
so they may import nothing else but the standard library.
"""

import importlib
import importlib.util
import re
import sys
from collections.abc import Iterable, Sequence
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType

from torch_pcops.compat._hook.upstreams import UPSTREAMS

_HOME = "torch_pcops.compat."

_ALL = UPSTREAMS.values()
_EXTENSIONS = {name for upstream in _ALL for name in upstream.extensions}
_COMMON_WORDS = {name for upstream in _ALL for name in upstream.common_words}
_NAMESPACES = {name for upstream in _ALL for name in upstream.namespaces}
_MEMBERS = {name: ours for upstream in _ALL for name, ours in upstream.members.items()}
_FOLDED = {ours: files.split() for upstream in _ALL for ours, files in upstream.folded.items()}
_REPAIRS = {name: repair for upstream in _ALL for name, repair in upstream.repairs.items()}
NAMES = {*_EXTENSIONS, *_MEMBERS, *(name for upstream in _ALL for name in upstream.packages)}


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
        if name in _REPAIRS:
            _REPAIRS[name]()
        if name in _NAMESPACES:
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
