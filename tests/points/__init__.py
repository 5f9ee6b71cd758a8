"""Sampling, neighbours, gathering and the PointNet++ layers."""
