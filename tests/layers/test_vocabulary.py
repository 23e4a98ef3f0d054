"""A large table is read and packed a block of rows at a time."""

import pytest

from support.engines import crowd, engine_for, play
from support.families import tiny_family
from support.families.gemma import PER_LAYER
from surefoot.checkpoint.safetensors_file import SafetensorsFile
from surefoot.layers import vocabulary


@pytest.mark.parametrize("flags", [{}, {"quantization": "int4"}, {"load_format": "dummy"}], ids=str)
def test_blocks_change_neither_a_bit_nor_the_fingerprint(monkeypatch, flags):
    def served():
        with engine_for(tiny_family(PER_LAYER), enforce_eager=True, max_num_seqs=2, **flags) as engine:
            return play(engine, crowd(2)), engine.info.fingerprint

    def noting_read(file, name, *where):
        tensor = read(file, name, *where)
        if "embed_tokens_per_layer" in name:
            rows_read.append(len(tensor))
        return tensor

    whole, read, rows_read = served(), SafetensorsFile.read, []
    monkeypatch.setattr(vocabulary, "_WEIGHTS_AT_ONCE", 64 * 48)
    monkeypatch.setattr(SafetensorsFile, "read", noting_read)
    assert served() == whole
    assert rows_read == ([] if "load_format" in flags else [64] * 5)
