"""What becomes of the keys of config.json that a family's reader does not ask for.

A key that transformers or vLLM acts on is read, refused or listed here as harmless, and a test holds every family to
that. Any other does nothing in them either, and is only reported.
"""

import logging
from fnmatch import fnmatchcase

from surefoot.checkpoint.config import Config

_log = logging.getLogger(__name__)

# Whatever the family, each with the value at which it changes nothing.
_FIXED = {"is_causal": True, "use_bidirectional_attention": False, "is_encoder_decoder": False}
_REFUSED = (
    *("attention_chunk_size", "rswa_window", "dual_chunk_attention_config"),  # Other masks.
    *("per_layer_config", "num_kv_shared_layers", "kv_sharing_modes"),  # Layers that differ from the rest.
    "configuration_files",  # transformers would read one of those in place of config.json.
)
_HARMLESS = (
    # About the file, and read elsewhere.
    *("architectures", "model_type", "auto_map", "*name_or_path", "transformers_*", "*_token_id", "tokenizer_class"),
    # How transformers runs a model, and what else it returns. The dtype is that of the tensors.
    *("*dtype", "use_bfloat16", "use_cache", "*_implementation*", "fusion_config", "distributed_config", "torchscript"),
    *("pretraining_tp", "chunk_size_feed_forward", "return_dict*", "output_attentions", "output_hidden_states"),
    *("output_router_logits", "output_scores", "is_decoder", "add_cross_attention", "tie_encoder_decoder"),
    # Training, and heads for other tasks.
    *("*dropout", "*layerdrop", "init_std", "initializer_*", "router_aux_loss_coef", "router_jitter_noise", "seq_aux"),
    *("aux_loss_alpha", "gradient_checkpointing", "*loss_type", "tf_legacy_loss", "confidence_head_alpha"),
    *("num_anchors", "id2label", "label2id", "num_labels", "problem_type"),
    # The defaults of a request, which generation_config.py reads if there is no generation_config.json.
    *("do_sample", "temperature", "top_[kp]", "typical_p", "*_penalty", "m??_length", "num_beam*", "early_stopping"),
    *("*no_repeat_ngram_size", "num_return_sequences", "*suppress_tokens", "bad_words_ids", "remove_invalid_values"),
    # Images, which a family reads only if the engine takes them, and the layers that only draft.
    *("vision_*", "mrope_section", "mrope_interleaved"),
    *("*mtp_*", "num_nextn_predict_layers", "chain_hidden_post_norm", "dspark_*", "enable_confidence_head"),
    # Which tensors are quantized, and how activations would be. Their dtypes say the first, and we do not round those.
    *("modules_to_*convert", "ignore", "ignored_layers", "targets", "dequantize", "scale_fmt", "quantization_status"),
    *("observer*", "dynamic", "global_compression_ratio"),
)
_MOST_SHOWN = 12


def refuse_common_options(config: Config, apart_from: tuple[str, ...] = ()) -> None:
    for section in (config.without(*apart_from), config.text_model().without(*apart_from)):
        for name, value in _FIXED.items():
            section.require(name, value)
        for name in _REFUSED:
            section.refuse(name)


def is_harmless(key: str) -> bool:
    """`key` is a path with dots."""
    return any(fnmatchcase(key.rpartition(".")[2], pattern) for pattern in _HARMLESS)


def report_unread(model: str, config: Config) -> None:
    """Once every reader has had `config`."""
    if keys := [key for key in config.unread() if not is_harmless(key)]:
        more = f" and {len(keys) - _MOST_SHOWN:,} more" * (len(keys) > _MOST_SHOWN)
        shown = ", ".join(f"{key!r:.80}" for key in keys[:_MOST_SHOWN])
        _log.info("In the config.json of %s, these keys have no effect: %s%s", model, shown, more)
