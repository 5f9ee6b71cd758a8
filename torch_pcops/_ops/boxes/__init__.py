"""Operators on rotated boxes."""
