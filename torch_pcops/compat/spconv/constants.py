"""Settings that clients read or assign."""

import os

# The layout of the checkpoints to load: K is Cout, C is Cin and RS the kernel's axes.
SAVED_WEIGHT_LAYOUT = os.environ.get("SPCONV_SAVED_WEIGHT_LAYOUT", "")
ALL_WEIGHT_IS_KRSC = True
FILTER_HWIO = False

# These tune the original's kernels, and change nothing here.
SPCONV_ALLOW_TF32 = False
SPCONV_DO_SORT = True
SPCONV_USE_DIRECT_TABLE = True
