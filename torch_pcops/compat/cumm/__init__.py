"""cumm 0.7, spconv's base library, as far as the users of spconv touch it."""

__version__ = "0.7.11"
