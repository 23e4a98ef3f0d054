"""Runs the tests of the audio ops on the Triton kernels."""

import pytest
from backends.test_audio_ops import *  # noqa: F403
from gpu.test_shared_ops import backends, batch_sizes, dtype  # noqa: F401

pytestmark = pytest.mark.triton
