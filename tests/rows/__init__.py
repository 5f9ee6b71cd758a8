"""Operators on feature rows."""
