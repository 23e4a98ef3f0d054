"""DeepSeek-V4's DSpark, made of transformers' layers of that model. It can be trained, and saved as released."""

import json

import torch
from safetensors.torch import load_file, save_file
from torch import nn

from support.families.deepseek_v4 import noisy_v4, released_tensors

LAYERS, BLOCK, RANK, NOISE_TOKEN, AUX_LAYERS = 2, 3, 8, 5, [0, 2]
FIELDS = {"dspark_block_size": BLOCK, "dspark_markov_rank": RANK, "dspark_noise_token_id": NOISE_TOKEN}
FIELDS |= {"dspark_target_layer_ids": AUX_LAYERS, "n_mtp_layers": LAYERS}


class PlainV4DSpark(nn.Module):
    def __init__(self, target):
        """`target` is a model of transformers."""
        super().__init__()
        width, vocab_size = target.config.hidden_size, target.config.vocab_size
        self._target = [target.requires_grad_(False)]  # In a list, so that it is no part of this module.
        self.body = noisy_v4(num_hidden_layers=LAYERS, compress_ratios=[0] * LAYERS, num_hash_layers=0).model
        del self.body.embed_tokens
        self.main_proj, self.main_norm = (
            nn.Linear(len(AUX_LAYERS) * width, width, bias=False),
            nn.RMSNorm(width, target.config.rms_norm_eps),
        )
        self.markov_head = nn.ModuleDict(
            {"markov_w1": nn.Embedding(vocab_size, RANK), "markov_w2": nn.Linear(RANK, vocab_size, bias=False)}
        )
        self.confidence_head = nn.ModuleDict({"proj": nn.Linear(width + RANK, 1, bias=False)})

    def aux_hidden_states(self, token_ids):
        """The mean of the streams that leave each aux layer, for [sequences, tokens]."""
        model, outputs = self._target[0].model, []
        hooks = [
            model.layers[index].register_forward_hook(lambda *call: outputs.append(call[2].mean(2)))
            for index in AUX_LAYERS
        ]
        model(token_ids, use_cache=False)
        for hook in hooks:
            hook.remove()
        return torch.cat(outputs, dim=-1)

    def states(self, token_ids, aux, anchors):
        """Before the final norm: [sequences, anchors, BLOCK, hidden_size]."""
        blocks = torch.full((len(token_ids), len(anchors), BLOCK), NOISE_TOKEN)
        blocks[:, :, 0] = token_ids[:, anchors]
        streams = (
            self._target[0].model.embed_tokens(blocks.flatten(1))[:, :, None].repeat(1, 1, self.body.config.hc_mult, 1)
        )
        context = self.main_norm(self.main_proj(aux))
        positions, mask = _laid_out(aux.shape[1], anchors, self.body.config.sliding_window)
        angles = {"main": self.body.rotary_emb(context, positions[None], "main")}
        for layer in self.body.layers:

            def attend(rows, layer=layer):
                both = torch.cat([context, layer.input_layernorm(rows)], dim=1)
                return layer.self_attn(both, angles, positions[None], {"sliding_attention": mask})[0][:, aux.shape[1] :]

            streams = _connected(layer.attn_hc, streams, attend)
            streams = _connected(
                layer.ffn_hc, streams, lambda rows, layer=layer: layer.mlp(layer.post_attention_layernorm(rows))
            )
        return self.body.hc_head(streams).unflatten(1, (-1, BLOCK))

    def heads(self, states, previous):
        """The logits, and the confidence."""
        embedded = self.markov_head.markov_w1(previous)
        logits = self._target[0].lm_head(self.body.norm(states)) + self.markov_head.markov_w2(embedded)
        return logits, self.confidence_head.proj(torch.cat([states, embedded], dim=-1))[..., 0].sigmoid()

    def learn(self, token_ids, first_anchor, steps):
        aux, anchors = self.aux_hidden_states(token_ids), torch.arange(first_anchor, token_ids.shape[1] - BLOCK)
        places = anchors[:, None] + torch.arange(BLOCK)
        optimizer = torch.optim.Adam(self.parameters(), lr=0.01, fused=True)
        for _ in range(steps):
            logits, _ = self.heads(self.states(token_ids, aux, anchors), token_ids[:, places])
            optimizer.zero_grad()
            nn.functional.cross_entropy(logits.flatten(0, 2), token_ids[:, places + 1].flatten()).backward()
            optimizer.step()

    def save_into(self, folder):
        """The first layer has what comes before the layers, and the last what comes after."""
        tensors = {}
        for name, tensor in self.state_dict().items():
            name = name.removeprefix("body.")
            stage = 0 if name.startswith("main_") else LAYERS - 1
            tensors[name.replace("layers.", "mtp.") if name.startswith("layers.") else f"mtp.{stage}.{name}"] = tensor
        own = released_tensors(tensors, torch.float32)
        save_file(load_file(folder / "model.safetensors") | own, folder / "model.safetensors")
        (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | FIELDS))


def _laid_out(context_len, anchors, window):
    """The context and then the blocks: their positions, and what each row may see."""
    context, starts = torch.arange(context_len), anchors.repeat_interleave(BLOCK)[:, None]
    seen = torch.cat([(context < starts) & (context >= starts - window), starts == starts.T], dim=1)
    seen = torch.cat([torch.ones(context_len, seen.shape[1], dtype=torch.bool), seen])
    return torch.cat([context, (anchors[:, None] + torch.arange(BLOCK)).flatten()]), torch.where(seen, 0.0, -torch.inf)


def _connected(connection, streams, sublayer):
    writes, mix, read = connection(streams)
    return writes[..., None] * sublayer(read)[:, :, None] + mix.mT @ streams
