"""Fixtures for the tests that read a model's files."""

import json

import pytest

from support.tiny import write_tiny_llama
from surefoot.errors import CheckpointError


@pytest.fixture
def folder(tmp_path):
    return write_tiny_llama(tmp_path / "model")


@pytest.fixture
def edit(folder):
    """Set fields of one of the folder's JSON files; `...` removes one."""

    def edit(file, **fields):
        path = folder / file
        content = (json.loads(path.read_bytes()) if path.exists() else {}) | fields
        path.write_text(json.dumps({name: value for name, value in content.items() if value is not ...}))

    return edit


@pytest.fixture
def refused():
    """Like `pytest.raises`, and the message must be one line."""

    def refused(pattern):
        return pytest.raises(CheckpointError, match=rf"\A(?=[^\n]*\Z).*{pattern}")

    return refused
