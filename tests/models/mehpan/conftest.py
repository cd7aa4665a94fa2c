import pytest

from mehpan_ray.kernels.threads import use_serial_arithmetic


@pytest.fixture(autouse=True)
def serial_arithmetic():
    """As in a fit. Threaded operations on these small tensors are many times slower on a busy machine."""
    with use_serial_arithmetic():
        yield
