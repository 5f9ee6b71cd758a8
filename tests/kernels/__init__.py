"""What a forced kernel must get right. A module here maps families to checks in CHECKS.

A check takes a device, and makes small calls that every kernel of the family can serve some of.
"""

import importlib
import pkgutil


def all_checks():
    modules = [f"{__name__}.{module.name}" for module in pkgutil.iter_modules(__path__)]
    return {k: v for module in modules for k, v in importlib.import_module(module).CHECKS.items()}
