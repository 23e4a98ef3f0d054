import pytest
import torch
from safetensors.torch import load_file, save_file

from support.tiny import write_tiny_llama
from surefoot.spec_decode.costs import RowCurve, StepCosts
from surefoot.spec_decode.lookup import LookupPolicy


@pytest.fixture(scope="session")
def cousin(tmp_path_factory):
    """The tiny target with its weights disturbed, so that its drafts are often right and often wrong."""
    folder = write_tiny_llama(tmp_path_factory.mktemp("cousin"), dtype=torch.bfloat16)
    generator = torch.Generator().manual_seed(1)
    tensors = load_file(folder / "model.safetensors")
    noisy = {name: (t * (1 + 0.02 * torch.randn(t.shape, generator=generator))).to(t) for name, t in tensors.items()}
    save_file(noisy, folder / "model.safetensors")
    return folder


@pytest.fixture(scope="session")
def stranger(tmp_path_factory):
    """The same vocabulary, and nothing else in common."""
    return write_tiny_llama(tmp_path_factory.mktemp("stranger"), seed=9, hidden_size=32, num_hidden_layers=1)


@pytest.fixture
def steady_costs(monkeypatch):
    """Those of a machine on which four rows are free. A tiny model's own times are all noise."""
    monkeypatch.setattr(RowCurve, "profile", lambda *_: RowCurve((1, 4), (1.0, 1.0)))
    monkeypatch.setattr(StepCosts, "record", lambda *_: None)
    monkeypatch.setattr(LookupPolicy, "_compare", lambda *_: None)
