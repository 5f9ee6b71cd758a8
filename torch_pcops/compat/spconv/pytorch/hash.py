"""The hash table, which can be imported but not made."""

from torch_pcops.compat._shared.unserved import unserved

HashTable = unserved("spconv.pytorch.hash.HashTable")
