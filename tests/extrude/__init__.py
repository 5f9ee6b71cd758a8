"""Extrusion."""
