"""DSpark in plain torch: one block at a time, with no cache. It reads a native folder with full layers by itself."""

import json
from typing import NamedTuple

import torch
from safetensors.torch import load_file
from torch.nn import functional


class Proposal(NamedTuple):
    hidden: torch.Tensor  # [rows of the block, hidden_size], after the final norm
    tokens: list[int]
    confidences: torch.Tensor | None = None


class PlainDSpark:
    def __init__(self, folder, target):
        """`target` is a model of transformers. It lends its embedding and head if the drafter has none."""
        self._config = json.loads((folder / "config.json").read_bytes())
        lent = {"embed_tokens.weight": target.model.embed_tokens.weight, "lm_head.weight": target.lm_head.weight}
        self._tensors = lent | load_file(folder / "model.safetensors")

    @torch.no_grad()
    def propose(self, target_states, anchor, count):
        """`target_states` are transformers' hidden states, each [tokens before the anchor, hidden_size]."""
        config = self._config
        aux_hidden_states = torch.cat([target_states[layer + 1] for layer in config["target_layer_ids"]], dim=-1)
        context = self._norm("hidden_norm", self._linear("fc", aux_hidden_states))
        rows = count if config.get("sample_from_anchor", True) else count + 1
        residual = self._tensors["embed_tokens.weight"][[anchor] + [config["mask_token_id"]] * (rows - 1)]
        for index in range(config["num_hidden_layers"]):
            layer = f"layers.{index}"
            residual += self._attend(f"{layer}.self_attn", context, self._norm(f"{layer}.input_layernorm", residual))
            residual += self._mlp(f"{layer}.mlp", self._norm(f"{layer}.post_attention_layernorm", residual))
        hidden = self._norm("norm", residual)
        return Proposal(hidden, *self._choose(hidden[-count:], anchor))

    def _choose(self, hidden, anchor):
        tokens, confidences = [anchor], []
        for row in hidden:
            logits, features = self._linear("lm_head", row), row
            if self._config["markov_rank"]:
                previous = self._tensors["markov_head.markov_w1.weight"][tokens[-1]]
                logits += self._linear("markov_head.markov_w2", previous)
                if self._config["confidence_head_with_markov"]:
                    features = torch.cat([row, previous])
            if self._config["enable_confidence_head"]:
                confidences.append(self._linear("confidence_head.proj", features).sigmoid())
            best = int(logits.argmax())
            tokens.append(best + int(self._tensors["d2t"][best]) if "d2t" in self._tensors else best)
        return tokens[1:], torch.cat(confidences) if confidences else None

    def _attend(self, name, context, block):
        def heads(part, rows):
            return (
                self._linear(f"{name}.{part}_proj", rows).unflatten(1, (-1, self._config["head_dim"])).transpose(0, 1)
            )

        seen = torch.cat([context, block])
        queries = self._rotate(self._norm(f"{name}.q_norm", heads("q", block)), start=len(context))
        keys = self._rotate(self._norm(f"{name}.k_norm", heads("k", seen)), start=0)
        mixed = functional.scaled_dot_product_attention(queries, keys, heads("v", seen), enable_gqa=True)
        return self._linear(f"{name}.o_proj", mixed.transpose(0, 1).flatten(1))

    def _rotate(self, heads, start):
        _, length, width = heads.shape
        frequencies = self._config["rope_theta"] ** (-torch.arange(0, width, 2) / width)
        angles = torch.arange(start, start + length)[:, None] * frequencies
        turned = torch.complex(*heads.chunk(2, dim=-1)) * torch.polar(torch.ones_like(angles), angles)
        return torch.cat([turned.real, turned.imag], dim=-1)

    def _mlp(self, name, rows):
        gate = functional.silu(self._linear(f"{name}.gate_proj", rows))
        return self._linear(f"{name}.down_proj", gate * self._linear(f"{name}.up_proj", rows))

    def _norm(self, name, rows):
        return functional.rms_norm(rows, rows.shape[-1:], self._tensors[f"{name}.weight"], self._config["rms_norm_eps"])

    def _linear(self, name, rows):
        return functional.linear(rows, self._tensors[f"{name}.weight"], self._tensors.get(f"{name}.bias"))
