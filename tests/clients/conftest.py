"""Where a client's checkout is."""

import os
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def checkout():
    """checkout("pointcept") is the folder in PCOPS_CLIENT_POINTCEPT. Without it, the test skips."""

    def find(name):
        variable = f"PCOPS_CLIENT_{name.upper()}"
        if not os.environ.get(variable):
            pytest.skip(f"set {variable} to a checkout")
        return Path(os.environ[variable]).resolve(strict=True)

    return find
