"""The interfaces of older extensions, as adapters over this package's kernels.

Each module here carries the name of the one it stands in for, and returns what that one returned.
Import it from here, or call :func:`install` and keep the old imports.
"""

from torch_pcops.compat._hook.finder import install as install
