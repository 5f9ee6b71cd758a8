"""Operators on pairs of images."""
