"""Settings that clients assign. They tune the original's kernels, and change nothing here."""

benchmark = False
allow_tf32 = allow_fp16 = True
hash_rsv_ratio = 2


def init() -> None:
    """There is nothing to prepare."""
