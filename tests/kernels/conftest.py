import pytest


@pytest.fixture(autouse=True)
def always_native(native_kernels):
    """Every test in this folder needs them."""
