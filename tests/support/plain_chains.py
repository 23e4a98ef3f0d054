"""MTP modules and EAGLE-3, made of transformers' layers. They can be trained, and saved as they are released.

tests/spec_decode/against_speculators.py compares them with the models of speculators, which is too heavy for the suite.
"""

import json
import re

import torch
from safetensors.torch import load_file, save_file
from torch import nn

from support.families import pre_norm
from support.families.building import BASE, noisy_model
from support.families.deepseek_v4 import noisy_v4, released_tensors

WIDTH, VOCAB_SIZE, EPSILON = BASE["hidden_size"], BASE["vocab_size"], BASE["rms_norm_eps"]


class PlainChain(nn.Module):
    """A subclass has `states`, the target's for [sequences, tokens], and `forward` over whole sequences.

    That takes states and the ids that follow them, and returns what the head takes and what the next pass takes.
    """

    def __init__(self, target):
        super().__init__()
        self._target = [target.requires_grad_(False)]  # In a list, so that it is no part of this module.
        self._generator = torch.Generator().manual_seed(1)

    @property
    def target(self):
        return self._target[0]

    def embed(self, token_ids):
        return self.target.get_input_embeddings()(token_ids)

    def logits(self, normed):
        return self.target.lm_head(normed)

    def fuse(self, states):
        return states

    @torch.no_grad()
    def propose(self, states, token_ids, count):
        """For one sequence, whose last id has no state yet. Returns the greedy drafts and what the head took."""
        states, following, hidden = self.fuse(states[:, : len(token_ids) - 1]), list(token_ids[1:]), []
        for _ in range(count):
            normed, fed_back = self(states, torch.tensor([following]))
            hidden.append(normed[0, -1])
            following.append(int(self.logits(normed[0, -1]).argmax()))
            states = torch.cat([states, fed_back[:, -1:]], dim=1)
        return following[-count:], torch.stack(hidden)

    def learn(self, token_ids, prompt_len, steps):
        """Two passes deep. The second sees only guessed states, which is near enough."""
        targets, optimizer = self.states(token_ids), torch.optim.Adam(self.parameters(), lr=0.01, fused=True)
        for _ in range(steps):
            states, loss = self.fuse(targets), 0
            for depth in (1, 2):
                normed, states = self(states[:, : token_ids.shape[1] - depth - 1], token_ids[:, depth:-1])
                logits, wanted = self.logits(normed[:, prompt_len - 1 :]), token_ids[:, prompt_len + depth :]
                loss += nn.functional.cross_entropy(logits.flatten(0, 1), wanted.flatten())
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()

    def _linear(self, inputs, outputs, bias=False):
        linear = nn.Linear(inputs, outputs, bias=bias)
        for tensor in linear.parameters():
            tensor.data = torch.randn(tensor.shape, generator=self._generator) * 1.5 / inputs**0.5
        return linear

    def _noisy(self, norm):
        norm.weight.data += 0.2 * torch.randn(norm.weight.shape, generator=self._generator)
        return norm


def add_to_checkpoint(folder, tensors):
    own = {name: tensor.detach().clone() for name, tensor in tensors.items()}
    save_file(load_file(folder / "model.safetensors") | own, folder / "model.safetensors", {"format": "pt"})


def _an_expert_each(tensors):
    for name, tensor in tensors.items():
        if not (found := re.fullmatch(r"(.*\.experts)\.(gate_up|down)_proj", name)):
            yield name, tensor
            continue
        parts = found[2].split("_")
        for expert, matrices in enumerate(tensor):
            for part, rows in zip(parts, matrices.chunk(len(parts)), strict=True):
                yield f"{found[1]}.{expert}.{part}_proj.weight", rows


class PlainMtp(PlainChain):
    """Qwen's, GLM's and DeepSeek-V3's: a model of one layer, whose embeddings are a projection."""

    def __init__(self, target):
        super().__init__(target)
        architecture = type(target).__name__.replace("ForConditionalGeneration", "ForCausalLM")
        if not architecture.startswith("Qwen"):
            kind = {"mlp_layer_types": ["sparse"]} if "Lite" in architecture else {"first_k_dense_replace": 0}
            self._prefix = f"model.layers.{target.config.num_hidden_layers}."
            self._names = {"body.layers.0.": "", "body.norm": "shared_head.norm"}
        else:
            kind, self._prefix = {"layer_types": ["full_attention"]}, "mtp."
            self._names = {"body.": "", "eh_proj": "fc", "enorm": "pre_fc_norm_embedding"}
            self._names["hnorm"] = "pre_fc_norm_hidden"
        fields = BASE | pre_norm.FIELDS[architecture] | kind | {"num_hidden_layers": 1}
        self.body = noisy_model(architecture, fields).model
        del self.body.embed_tokens
        self.enorm, self.hnorm = (self._noisy(type(self.body.norm)(WIDTH, EPSILON)) for _ in range(2))
        self.eh_proj = self._linear(2 * WIDTH, WIDTH)

    def states(self, token_ids):
        return self.target.model(token_ids, use_cache=False).last_hidden_state

    def forward(self, states, following):
        joined = self.eh_proj(torch.cat([self.enorm(self.embed(following)), self.hnorm(states)], dim=-1))
        return (self.body(inputs_embeds=joined, use_cache=False).last_hidden_state,) * 2

    def save_into(self, folder):
        tensors = {}
        for name, tensor in _an_expert_each(self.state_dict()):
            for ours, theirs in self._names.items():
                name = name.replace(ours, theirs)
            tensors[self._prefix + name] = tensor
        if self._prefix != "mtp.":
            tensors[f"{self._prefix}embed_tokens.weight"] = self.target.model.embed_tokens.weight
            tensors[f"{self._prefix}shared_head.head.weight"] = self.target.lm_head.weight
        add_to_checkpoint(folder, tensors)


class PlainV4Mtp(PlainChain):
    def __init__(self, target):
        super().__init__(target)
        self.body = noisy_v4(num_hidden_layers=1, compress_ratios=[0], num_hash_layers=0).model
        del self.body.embed_tokens
        self.enorm, self.hnorm = (self._noisy(nn.RMSNorm(WIDTH, EPSILON)) for _ in range(2))
        self.e_proj, self.h_proj = self._linear(WIDTH, WIDTH), self._linear(WIDTH, WIDTH)

    def states(self, token_ids):
        return _streams_and_result(self.target.model, input_ids=token_ids)[0]

    def forward(self, states, following):
        embedded = self.e_proj(self.enorm(self.embed(following)))
        joined = embedded[:, :, None] + self.h_proj(self.hnorm(states))
        with self.body.layers[0].register_forward_pre_hook(lambda _, given: (joined, *given[1:])):
            return _streams_and_result(self.body, inputs_embeds=embedded)[::-1]

    def save_into(self, folder):
        tensors = {re.sub(r"^(body\.(layers\.0\.)?)?", "mtp.0.", name): t for name, t in self.state_dict().items()}
        add_to_checkpoint(folder, released_tensors(tensors, torch.float32))


def _streams_and_result(model, **inputs):
    streams = []
    with model.hc_head.register_forward_pre_hook(lambda _, given: streams.extend(given)):
        result = model(**inputs, use_cache=False).last_hidden_state
    return streams[0], result


class PlainEagle3(PlainChain):
    def __init__(self, target, taps, kind="llama", layers=None, own_embeddings=True, **options):
        """`taps` count the layers' inputs. `layers` has more of the layers' fields, and `options` the drafter's."""
        super().__init__(target)
        self.taps, self.kind, self.options = taps, kind, options
        self.fields = BASE | {"num_hidden_layers": 1, "head_dim": 24, "rope_theta": 500.0} | (layers or {})
        body = noisy_model(f"{kind.capitalize()}ForCausalLM", self.fields).model
        self._rotary, self.layers, self.norm = [body.rotary_emb], body.layers, body.norm
        self.embed_tokens = body.embed_tokens if own_embeddings else None
        first, bias = self.layers[0], self.fields.get("attention_bias", False)
        first.hidden_norm = self._norm(WIDTH)
        for name in ("q_proj", "k_proj", "v_proj"):
            setattr(first.self_attn, name, self._linear(2 * WIDTH, getattr(first.self_attn, name).out_features, bias))
        self.fc = self._linear(len(taps) * WIDTH, WIDTH) if taps else nn.Identity()
        self.input_norm = self._norm(len(taps) * WIDTH) if options.get("norm_before_fc") else nn.Identity()
        self.fc_norm = nn.ModuleList(
            self._norm(WIDTH) if options.get("fc_norm") else nn.Identity() for _ in taps or "1"
        )
        self.keep_tokens(torch.randperm(VOCAB_SIZE, generator=self._generator)[: options.get("draft_vocab_size")])

    def keep_tokens(self, token_ids):
        self.token_ids, self.lm_head = token_ids.unique(), self._linear(WIDTH, len(token_ids.unique()))

    def embed(self, token_ids):
        return self.embed_tokens(token_ids) if self.embed_tokens else super().embed(token_ids)

    def logits(self, normed):
        return torch.full((*normed.shape[:-1], VOCAB_SIZE), -1e9).index_copy(-1, self.token_ids, self.lm_head(normed))

    def states(self, token_ids):
        found = self.target(token_ids, output_hidden_states=True, use_cache=False).hidden_states
        return torch.cat([found[tap] for tap in self.taps or [-1]], dim=-1)

    def fuse(self, states):
        each = zip(self.fc_norm, self.input_norm(states).chunk(len(self.fc_norm), dim=-1), strict=True)
        return self.fc(torch.cat([norm(part) for norm, part in each], dim=-1))

    def forward(self, states, following):
        first, positions = self.layers[0], torch.arange(following.shape[1])
        back = positions[:, None] - positions
        seen = (back >= 0) & (back < self.fields.get("sliding_window", len(positions)))
        given = {"attention_mask": torch.where(seen, 0.0, -torch.inf)[None, None]}
        given["position_embeddings"] = self._rotary[0](states, positions[None])
        normed = first.hidden_norm(states)
        attended, _ = first.self_attn(torch.cat([first.input_layernorm(self.embed(following)), normed], -1), **given)
        hidden = attended + (normed if self.options.get("norm_before_residual") else states)
        hidden = hidden + first.mlp(first.post_attention_layernorm(hidden))
        for layer in self.layers[1:]:
            hidden = layer(hidden, **given)
        return self.norm(hidden), self.norm(hidden) if self.options.get("norm_output") else hidden

    def save(self, folder, format="original", **overrides):
        folder.mkdir(parents=True, exist_ok=True)
        tensors, size = self.state_dict(), len(self.token_ids)
        if size < VOCAB_SIZE:
            tensors |= {"d2t": self.token_ids - torch.arange(size)}
            tensors |= {"t2d": torch.isin(torch.arange(VOCAB_SIZE), self.token_ids)}
        layers = self.fields | {"model_type": self.kind}
        if format == "original":
            tensors = {name.replace("layers.0.", "midlayer."): tensor for name, tensor in tensors.items()}
            architecture = "Eagle3Qwen3ForCausalLM" if self.kind == "qwen3" else "LlamaForCausalLMEagle3"
            config = layers | {"architectures": [architecture]}
        else:
            config = {"architectures": ["Eagle3DraftModel"], "speculators_model_type": "eagle3"}
            config |= {"transformer_layer_config": layers, "norm_before_residual": False}
        config |= self.options | {"draft_vocab_size": size, "eagle_aux_hidden_state_layer_ids": self.taps} | overrides
        (folder / "config.json").write_text(json.dumps(config))
        save_file({name: tensor.clone() for name, tensor in tensors.items()}, folder / "model.safetensors")
        return folder

    def _norm(self, width):
        return self._noisy(nn.RMSNorm(width, EPSILON))
