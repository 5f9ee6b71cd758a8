"""The hash table, which can be imported but not made."""

from torch_pcops.compat.spconv.pytorch.ops import _unserved

HashTable = _unserved("hash.HashTable")
