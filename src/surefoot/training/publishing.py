"""A drafter in its published format: z-lab's for DFlash and DFlash2, DeepSpec's for DSpark."""

from typing import Any

import torch
from torch import Tensor

from surefoot.training.drafter import ROPE_THETA, Drafter
from surefoot.training.heads import SELECTOR_TOP_K
from surefoot.training.layers import CONV_KERNEL_SIZE, NORM_EPS, conv_group_size
from surefoot.training.storage import json_bytes, tensor_bytes

_ARCHITECTURES = {"dflash": "DFlashDraftModel", "dflash2": "DFlash2DraftModel", "dspark": "Qwen3DSparkModel"}


def drafter_files(drafter: Drafter, vocabulary: Tensor) -> dict[str, bytes]:
    """`vocabulary` holds the ids that may be drafted, in order. Only DSpark, with its own head, can leave any out."""
    config = _backbone_config(drafter) | _method_config(drafter, len(vocabulary))
    return {"config.json": json_bytes(config), "model.safetensors": tensor_bytes(_tensors(drafter, vocabulary))}


def _tensors(drafter: Drafter, vocabulary: Tensor) -> dict[str, Tensor]:
    target = drafter.target
    # Released DFlash2 files store the codebooks as bare tensors.
    tensors = {name.replace("codebook.weight", "codebook"): value for name, value in drafter.state_dict().items()}
    tensors["fc.weight"] = tensors["fc.weight"] * tensors.pop("tap_scale")
    if drafter.markov_head:
        tensors["embed_tokens.weight"] = target.embedding
        tensors["lm_head.weight"] = target.head[vocabulary]
        tensors["markov_head.markov_w2.weight"] = drafter.markov_head.markov_w2.weight[vocabulary]
    tensors = {name: value.to(target.dtype) for name, value in tensors.items()}
    if len(vocabulary) < target.config.vocab_size:
        tensors["d2t"] = vocabulary - torch.arange(len(vocabulary), device=vocabulary.device)
    return tensors


def _backbone_config(drafter: Drafter) -> dict[str, Any]:
    recipe, target = drafter.recipe, drafter.target.config
    return {
        "architectures": [_ARCHITECTURES[recipe.method]],
        "model_type": "qwen3",
        "dtype": str(drafter.target.dtype).removeprefix("torch."),
        "vocab_size": target.vocab_size,
        "hidden_size": target.hidden_size,
        "intermediate_size": drafter.intermediate_size,
        "num_hidden_layers": recipe.layers,
        "layer_types": ["full_attention"] * recipe.layers,
        "num_attention_heads": drafter.heads,
        "num_key_value_heads": drafter.heads,
        "head_dim": target.head_dim,
        "hidden_act": "silu",
        "attention_bias": False,
        "rms_norm_eps": NORM_EPS,
        "rope_theta": ROPE_THETA,
        "max_position_embeddings": target.max_positions,
        "tie_word_embeddings": False,
        "num_target_layers": target.num_hidden_layers,
        "block_size": recipe.block_size,
    }


def _method_config(drafter: Drafter, draft_vocab_size: int) -> dict[str, Any]:
    target = drafter.target
    fields: dict[str, Any] = {"target_layer_ids": list(target.aux_layers), "mask_token_id": drafter.mask_token_id}
    if draft_vocab_size < target.config.vocab_size:
        fields["draft_vocab_size"] = draft_vocab_size
    if drafter.markov_head:
        return fields | {
            "markov_rank": drafter.rank,
            "markov_head_type": "vanilla",
            "enable_confidence_head": True,
            "confidence_head_with_markov": True,
            "num_anchors": 512,  # DeepSpec's model requires it, and uses it only to train.
        }
    if drafter.candidate_selector:
        fields |= {
            "conv_kernel_size": CONV_KERNEL_SIZE,
            "conv_group_size": conv_group_size(target.config.hidden_size),
            "selector_rank": drafter.rank,
            "selector_top_k": SELECTOR_TOP_K,
        }
    return {"dflash_config": fields}
