"""What a family can choose in the decoder loop, and what the fingerprint makes of its config."""

import json

from safetensors.torch import load_file, save_file

from support.families import tiny_family
from surefoot.backends.devices import open_backend
from surefoot.checkpoint.checkpoint import Checkpoint
from surefoot.checkpoint.weights import EMBEDDINGS
from surefoot.config.options import EngineOptions
from surefoot.engine.fingerprint import fingerprint
from surefoot.layers.vocabulary import Head, Vocabulary
from surefoot.models.decoder import Decoder
from surefoot.models.loader import DummySource, ModelSource


def test_a_decoder_with_another_head_needs_no_lm_head(folder):
    def classifier(scope, config):
        embeddings = Vocabulary(scope, EMBEDDINGS, config.vocab_size, config.hidden_size)
        return embeddings, Head(scope, Vocabulary(scope, "score", 2, config.hidden_size))

    tensors = load_file(folder / "model.safetensors")
    kept = {name: tensors[name] for name in (f"{EMBEDDINGS}.weight", "model.norm.weight")}
    save_file(kept | {"score.weight": kept[f"{EMBEDDINGS}.weight"][:2].clone()}, folder / "model.safetensors")
    source = ModelSource(Checkpoint.open(str(folder)), "auto")
    model, _ = source.count_memory(lambda scope: Decoder(scope, source.config, lambda *_: None, head=classifier))
    assert model.lm_head.vocabulary.shape == (2, source.config.hidden_size)


def test_the_fingerprint_covers_the_configs_of_the_layers_and_a_familys_own_fields(tmp_path):
    fields = json.loads((tiny_family("GraniteMoeHybridForCausalLM") / "config.json").read_text())
    multipliers = ("attention_multiplier", "embedding_multiplier", "residual_multiplier", "logits_scaling")
    edits = [{}, *({name: 1} for name in multipliers), {"position_embedding_type": None}, {"attention_bias": True}]
    backend, found = open_backend("auto", 1), set()
    for edit in edits:
        (tmp_path / "config.json").write_text(json.dumps(fields | edit))
        source = DummySource(Checkpoint.open(str(tmp_path)), "auto")
        found.add(fingerprint(EngineOptions(model=str(tmp_path)), source, backend, []))
    assert len(found) == len(edits)
