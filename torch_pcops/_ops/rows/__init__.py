"""Operators on (N, C) feature rows, which points and voxels both use."""
