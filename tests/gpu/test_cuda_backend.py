"""What only a GPU can show. There, the engine's own tests run on it too."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from support.engines import crowd, engine_for, paths_taken, play, reference
from surefoot import LLM, ConfigError
from surefoot.backends.devices import open_backend
from surefoot.errors import CaptureError
from surefoot.graphs.buffers import StepBuffers
from surefoot.layers.mlp import GatedMLP
from surefoot.models.decoder import Decoder

pytestmark = pytest.mark.needs_gpu


@pytest.fixture
def gpu():
    backend = open_backend("cuda")
    yield backend
    backend.close()


def test_transfers_keep_their_order_while_the_gpu_is_behind(gpu):
    # Enough bytes to go round the staging ring several times, in pieces that do not fit its slots.
    buffer, downloads = gpu.zeros((300_001,), torch.int32), []
    torch.cuda._sleep(10**9)
    for value in range(30):
        gpu.upload(buffer, np.full(len(buffer), value, np.int32))
        downloads.append(gpu.download([buffer]))
    assert [np.unique(download.wait()[0]).tolist() for download in downloads] == [[value] for value in range(30)]
    assert all(download.finished() for download in downloads)


def test_a_capture_computes_nothing_and_a_replay_reads_the_buffers(gpu):
    source, out, live = gpu.zeros((4, 8), torch.float32), gpu.zeros((4, 8), torch.float32), gpu.zeros((1,), torch.int32)
    gpu.warm_up(lambda: gpu.ops.add(None, source, 2, out, live))
    source.fill_(1), live.fill_(4)
    gpu.begin_capture()
    gpu.ops.add(None, source, 2, out, live)
    graph = gpu.end_capture()
    assert graph and out.sum() == 0
    source.fill_(3), live.fill_(2)
    gpu.replay(graph)
    assert out[:, 0].tolist() == [6, 6, 0, 0]


def test_a_piece_of_plain_torch_is_kept_and_an_empty_one_is_not(gpu):
    buffer = gpu.zeros((4,), torch.float32)
    gpu.warm_up(lambda: buffer.add_(0))
    gpu.begin_capture()
    assert not gpu.end_capture()
    gpu.begin_capture()
    buffer.add_(1)
    assert gpu.end_capture()


def test_plain_torch_in_a_layer_is_recorded(tiny, monkeypatch):
    real = GatedMLP.__call__
    monkeypatch.setattr(GatedMLP, "__call__", lambda self, hidden, step: real(self, hidden.mul_(2).mul_(0.5), step))
    with engine_for(tiny, max_num_seqs=4) as engine:
        assert play(engine, crowd(3)) == reference(tiny, crowd(3))
        assert paths_taken(engine) == {"full"}


def test_the_self_check_finds_baked_token_ids(tiny, monkeypatch):
    real_embed, real_fill, stale = Decoder.embed, StepBuffers.fill, []

    def fill(self, batch, key):
        stale[:] = [torch.zeros_like(self.input_batch.token_ids)]
        real_fill(self, batch, key)

    def embed(self, step):
        ids = (
            stale[0][: len(step.batch.token_ids)] if torch.cuda.is_current_stream_capturing() else step.batch.token_ids
        )
        return real_embed(self, replace(step, batch=replace(step.batch, token_ids=ids)))

    monkeypatch.setattr(StepBuffers, "fill", fill)
    monkeypatch.setattr(Decoder, "embed", embed)
    with pytest.raises(CaptureError, match="its replay and the eager step differ"):
        LLM(tiny, max_num_seqs=4)


def test_a_model_that_does_not_fit(tiny):
    with pytest.raises(ConfigError, match=r"need .* of memory, and 0.00 GiB is available"):
        LLM(tiny, gpu_memory_utilization=0.001)
