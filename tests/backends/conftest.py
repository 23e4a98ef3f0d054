import pytest
from ops.conftest import backend, backends, cpu, seeded_torch  # noqa: F401

from surefoot.backends.cpu.backend import supported_isas


@pytest.fixture(params=sorted({supported_isas()[0], "portable"}))
def isa(request):
    """The pins run whole engines on the other sets."""
    return request.param
