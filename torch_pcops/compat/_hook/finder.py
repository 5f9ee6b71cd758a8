"""The import hook that serves the old module names.

`site/sitecustomize.py` loads this file and upstreams.py on their own while an interpreter starts,
so they may import nothing else but the standard library.
"""

import functools
import importlib
import logging
import re
import sys
from collections.abc import Iterable, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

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
_TORCHSPARSE = UPSTREAMS["torchsparse"]
VERSIONS = _TORCHSPARSE.versions


class _Unnamed(str):
    """The default version, as against the same one named by the user."""


_DEFAULT = _Unnamed(next(iter(VERSIONS)))


def _module_for(package: str, leaf: str) -> str | None:
    """Our module that stands for `leaf` within our `package`, if there is one."""
    if leaf in _FOLDED.get(package, ()):
        return package
    folder = Path(__file__).parents[1].joinpath(*package.split("."))
    return f"{package}.{leaf}" if PathFinder.find_spec(leaf, [str(folder)]) else None


def _has(package: str, names: list[str]) -> bool:
    for place, name in enumerate(names, 1):
        module = _module_for(package, name)
        if module is None:
            return place == len(names) and name in vars(importlib.import_module(_HOME + package))
        package = module
    return True


def _version_hint(package: str, leaf: str) -> str | None:
    """How to get the name `leaf`, which our `package` lacks, if another version has it."""
    root, *names = f"{package}.{leaf}".split(".")
    if root not in VERSIONS.values() or leaf.startswith("_"):
        return None
    missing = f"torchsparse.{'.'.join(names)} belongs to torchsparse"
    for version, other in VERSIONS.items():
        if other != root and _module_for("", other) and _has(other, names):
            choice = f'install(torchsparse="{version}") or `run --torchsparse {version}`'
            return f"{missing} {version}: choose that with {choice}"
    older, remedy = _TORCHSPARSE.older
    return f"{missing} {remedy}" if ".".join(names) in older.split() else None


def _missing_attribute(package: str, name: str) -> NoReturn:
    plain = f"module {_HOME + package!r} has no attribute {name!r}"
    raise AttributeError(_version_hint(package, name) or plain)


def _inside_ours(package: str, leaf: str) -> str | None:
    module = _module_for(package, leaf)
    if module is None and (hint := _version_hint(package, leaf)):
        raise ModuleNotFoundError(hint)
    return module


class _Alias:
    """A loader that puts one of our modules under an old name. Both names give one object."""

    def __init__(self, target: str) -> None:
        self.target = target

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        ours = sys.modules[module.__name__] = importlib.import_module(_HOME + self.target)
        for leaf in _FOLDED.get(self.target, ()):
            if leaf in vars(ours):  # importing it later would put a module in that name's place
                sys.modules[f"{module.__name__}.{leaf}"] = ours
        if self.target.partition(".")[0] in VERSIONS.values():
            vars(ours).setdefault("__getattr__", functools.partial(_missing_attribute, self.target))
        if module.__name__ == "torchsparse" and isinstance(_FINDER.torchsparse, _Unnamed):
            logging.getLogger("torch_pcops").warning(
                "torch_pcops serves torchsparse 1.4, whose coordinates are (x, y, z, batch). Code "
                'for 2.1 needs install(torchsparse="2.1") or `run --torchsparse 2.1`. Naming 1.4 '
                "silences this."
            )


def _alias(name: str, target: str) -> ModuleSpec:
    return ModuleSpec(name, _Alias(target), origin=_HOME + target)  # type: ignore[arg-type]


class _Placeholder:
    """A loader of modules that have every function, and raise when one is called."""

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        def function(name: str) -> Any:
            if name.startswith("__"):
                raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")

            def refuse(*args: Any, **kwargs: Any) -> NoReturn:
                raise NotImplementedError(
                    f"{module.__name__}.{name} was called, but {module.__name__} is a placeholder: "
                    "install the real module"
                )

            return refuse

        vars(module)["__getattr__"] = function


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
        self.placeholders: set[str] = set()
        self.torchsparse: str = _DEFAULT

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        parent, _, leaf = name.rpartition(".")
        parent_name = getattr(sys.modules.get(parent), "__name__", "")
        if parent_name.startswith(_HOME):
            ours = _inside_ours(parent_name.removeprefix(_HOME), leaf)
            return None if ours is None or parent == parent_name else _alias(name, ours)
        if name.startswith(_HOME):
            return None
        if name in _REPAIRS:
            _REPAIRS[name]()
        if name in _NAMESPACES:
            return self._elsewhere(name, path) or ModuleSpec(name, None, is_package=True)

        known = leaf if leaf in _EXTENSIONS else ".".join(name.split(".")[-2:])
        held = {name, leaf, name.partition(".")[0]} & self.placeholders
        if known not in NAMES and not held:
            return None
        if known not in self.override:
            theirs = self._elsewhere(name, path)
            if theirs is not None and not _is_unbuilt_source(theirs):
                return theirs
        if known not in NAMES:
            return ModuleSpec(name, _Placeholder(), is_package=True)  # type: ignore[arg-type]
        if path is not None and known in _EXTENSIONS and not _package_means_ours(path, leaf):
            return None
        root, dot, rest = _MEMBERS.get(known, known).partition(".")
        return _alias(
            name, (VERSIONS[self.torchsparse] if root == "torchsparse" else root) + dot + rest
        )

    def _elsewhere(self, name: str, path: Sequence[str] | None) -> ModuleSpec | None:
        # Only later finders: an earlier one may be a hook that is itself asking the rest.
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (finder.find_spec(name, path) for finder in later if hasattr(finder, "find_spec"))
        return next((spec for spec in specs if spec is not None), None)


_FINDER = _Finder()


def _names(names: Iterable[str]) -> set[str]:
    return {names} if isinstance(names, str) else set(names)


def install(
    *, override: Iterable[str] = (), torchsparse: str = _DEFAULT, placeholders: Iterable[str] = ()
) -> None:
    """Makes the original extensions' names importable. Nothing is loaded until it is imported.

    A module that Python can find by itself always wins, be it the original or an unrelated one of
    the same name. Calling this again is harmless, and keeps what earlier calls chose.

    Args:
        override: names to serve even where Python finds such a module, for an original that is
            installed but does not load. It has no effect on a module already imported.
        torchsparse: the version to serve under that name, "1.4" or "2.1". Until one is named,
            importing it says which one it is.
        placeholders: other modules that a program imports but may never call. Each imports if it
            is missing, and calling anything in it raises NotImplementedError.

    Example:
        >>> install()
        >>> from pointnet2_ops import pointnet2_utils
    """
    override, placeholders = _names(override), _names(placeholders)
    if unknown := override - NAMES:
        raise ValueError(f"override must name some of {sorted(NAMES)}, got {sorted(unknown)}")
    for name in placeholders:
        if not isinstance(name, str) or not all(map(str.isidentifier, name.split("."))):
            raise ValueError(f"placeholders must be names of modules, got {name!r}")
    if not isinstance(torchsparse, str) or torchsparse not in VERSIONS:
        raise ValueError(f"torchsparse must be one of {list(VERSIONS)}, got {torchsparse!r}")
    if torchsparse is not _DEFAULT:
        served = getattr(sys.modules.get("torchsparse"), "__name__", "")
        if served.startswith(_HOME) and served != _HOME + VERSIONS[torchsparse]:
            raise ValueError(
                f"torchsparse {_FINDER.torchsparse} is imported already: choose {torchsparse} first"
            )
        _FINDER.torchsparse = torchsparse
    _FINDER.override |= override
    _FINDER.placeholders |= placeholders
    if _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)
