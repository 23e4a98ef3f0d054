"""Kimi-K3 in plain float64 torch, from the released files, since transformers has no class for it.

It shares no code with the engine, and has no cache. Without K3's options it is Kimi-Linear, which transformers has.
"""

import json
from types import SimpleNamespace

import torch
from safetensors.torch import load_file
from torch.nn import functional


class PlainKimi:
    def __init__(self, folder):
        config = json.loads((folder / "config.json").read_text())
        self.fields = config.get("text_config", config)
        stored = load_file(folder / "model.safetensors")
        self.tensors = {name.removeprefix("language_model."): tensor.double() for name, tensor in stored.items()}

    def __call__(self, ids):
        """For a batch of one. `sums` has the running sum after each layer."""
        running, blocks, sums = self.tensors["model.embed_tokens.weight"][ids[0]], [], []
        block_size = self.fields.get("attn_res_block_size")
        for index in range(self.fields["num_hidden_layers"]):
            layer = f"model.layers.{index}"
            inputs = self._norm(f"{layer}.input_layernorm", self._recall(f"{layer}.self_attention", [*blocks, running]))
            if block_size and index % block_size == 0:
                blocks, running = [*blocks, running], 0
            mixer = self._delta if index + 1 in self.fields["linear_attn_config"]["kda_layers"] else self._attention
            running = running + mixer(f"{layer}.self_attn", inputs)
            inputs = self._norm(f"{layer}.post_attention_layernorm", self._recall(f"{layer}.mlp", [*blocks, running]))
            if index < self.fields["first_k_dense_replace"]:
                running = running + self._mlp(f"{layer}.mlp", inputs)
            else:
                running = running + self._experts(f"{layer}.block_sparse_moe", inputs)
            sums.append(running)
        final = self._norm("model.norm", self._recall("model.output_attn", [*blocks, running]))
        head = "model.embed_tokens" if self.fields["tie_word_embeddings"] else "lm_head"
        return SimpleNamespace(logits=self._linear(head, final)[None], sums=sums)

    def _linear(self, name, inputs):
        return inputs @ self.tensors[f"{name}.weight"].T

    def _norm(self, name, inputs, epsilon=None):
        mean_square = inputs.square().mean(-1, keepdim=True) + (epsilon or self.fields["rms_norm_eps"])
        return inputs / mean_square.sqrt() * self.tensors[f"{name}.weight"]

    def _recall(self, name, sources):
        if len(sources) == 1:
            return sources[0]
        sources = torch.stack(sources)
        return (self._linear(f"{name}_res_proj", self._norm(f"{name}_res_norm", sources)).softmax(0) * sources).sum(0)

    def _delta(self, name, inputs):
        fields, length = self.fields["linear_attn_config"], len(inputs)
        heads, dim = fields["num_heads"], fields["head_dim"]

        def convolved(letter):
            taps = self.tensors[f"{name}.{letter}_conv1d.weight"]
            padded = functional.pad(self._linear(f"{name}.{letter}_proj", inputs).T, (taps.shape[2] - 1, 0))
            return functional.silu(functional.conv1d(padded, taps, groups=len(taps))).T.reshape(length, heads, dim)

        def low_rank(letter):
            return self._linear(f"{name}.{letter}_b_proj", self._linear(f"{name}.{letter}_a_proj", inputs))

        queries, keys, values = map(convolved, "qkv")
        queries, keys = (rows / (rows.square().sum(2, keepdim=True) + 1e-6).sqrt() for rows in (queries, keys))
        rates = self.tensors[f"{name}.A_log"].flatten()[:heads, None].exp()
        logits = (low_rank("f") + self.tensors[f"{name}.dt_bias"]).view(length, heads, dim)
        bound = fields.get("gate_lower_bound")
        decays = (bound * (rates * logits).sigmoid() if bound else -rates * functional.softplus(logits)).exp()
        betas = self._linear(f"{name}.b_proj", inputs).sigmoid()
        memory, recalled = inputs.new_zeros(heads, dim, dim), []
        for query, key, value, decay, beta in zip(queries, keys, values, decays, betas, strict=True):
            memory = memory * decay[:, :, None]
            memory = memory + (beta[:, None] * key)[:, :, None] * (value[:, None] - key[:, None] @ memory)
            recalled.append((query[:, None] @ memory)[:, 0] / dim**0.5)
        gates = self._linear(f"{name}.g_proj", inputs) if fields.get("use_full_rank_gate") else low_rank("g")
        normed = self._norm(f"{name}.o_norm", torch.stack(recalled)).flatten(1)
        return self._linear(f"{name}.o_proj", normed * gates.sigmoid())

    def _attention(self, name, inputs):
        heads, rank, plain = (
            self.fields[field] for field in ("num_attention_heads", "kv_lora_rank", "qk_nope_head_dim")
        )

        def by_head(rows):
            return rows.view(len(rows), heads, -1).transpose(0, 1)

        if self.fields["q_lora_rank"]:
            narrow = self._norm(f"{name}.q_a_layernorm", self._linear(f"{name}.q_a_proj", inputs), 1e-6)
            queries = self._linear(f"{name}.q_b_proj", narrow)
        else:
            queries = self._linear(f"{name}.q_proj", inputs)
        latents, shared_keys = self._linear(f"{name}.kv_a_proj_with_mqa", inputs).tensor_split([rank], 1)
        expanded = by_head(self._linear(f"{name}.kv_b_proj", self._norm(f"{name}.kv_a_layernorm", latents, 1e-6)))
        keys = torch.cat([expanded[..., :plain], shared_keys.expand(heads, -1, -1)], 2)
        attended = functional.scaled_dot_product_attention(
            by_head(queries), keys, expanded[..., plain:], is_causal=True
        )
        attended = attended.transpose(0, 1).flatten(1)
        if self.fields.get("mla_use_output_gate"):
            attended = attended * self._linear(f"{name}.g_proj", inputs).sigmoid()
        return self._linear(f"{name}.o_proj", attended)

    def _mlp(self, name, inputs, parts=("gate_proj", "up_proj", "down_proj")):
        gate, up = (self._linear(f"{name}.{part}", inputs) for part in parts[:2])
        openness = gate.sigmoid()
        if self.fields["hidden_act"] == "situ":
            gate_bound, up_bound = self.fields["activation_situ_beta"], self.fields["activation_situ_linear_beta"]
            gate, up = gate_bound * (gate / gate_bound).tanh(), up_bound * (up / up_bound).tanh()
        return self._linear(f"{name}.{parts[2]}", gate * openness * up)

    def _experts(self, name, inputs):
        """Every expert runs, and those not chosen weigh nothing. There are no groups."""
        scores = self._linear(f"{name}.gate", inputs).sigmoid()
        ranks = scores + self.tensors[f"{name}.gate.e_score_correction_bias"]
        weights = scores * (ranks >= ranks.topk(self.fields["num_experts_per_token"]).values[:, -1:])
        weights /= weights.sum(1, keepdim=True) if self.fields["moe_renormalize"] else 1
        latent = self.fields.get("routed_expert_hidden_size")
        narrow = self._linear(f"{name}.routed_expert_down_proj", inputs) if latent else inputs
        total = self.fields["routed_scaling_factor"] * sum(
            weight[:, None] * self._mlp(f"{name}.experts.{expert}", narrow, ("w1", "w3", "w2"))
            for expert, weight in enumerate(weights.T)
        )
        if latent:
            total = self._norm(f"{name}.routed_expert_norm", total) if self.fields["latent_moe_use_norm"] else total
            total = self._linear(f"{name}.routed_expert_up_proj", total)
        return total + (self._mlp(f"{name}.shared_experts", inputs) if self.fields["num_shared_experts"] else 0)
