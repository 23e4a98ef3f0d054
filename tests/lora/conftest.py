import pytest

from support.adapters import write_adapter


@pytest.fixture(scope="session")
def adapters(tiny, tmp_path_factory):
    """Three, of different ranks and modules."""
    folder = tmp_path_factory.mktemp("adapters")
    return [
        write_adapter(folder / "wide", tiny, 1, rank=16),
        write_adapter(folder / "narrow", tiny, 2, rank=1, modules=("q_proj", "v_proj")),
        write_adapter(folder / "ends", tiny, 3, rank=5, modules=("embed_tokens", "down_proj", "lm_head")),
    ]
