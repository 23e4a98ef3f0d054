"""A tiny Voxtral, with tekken.json in place of tokenizer.json as in the released folders."""

import base64
import json

import torch

from support.families.building import BASE, Tiny, noisy_model

VOXTRAL = "VoxtralForConditionalGeneration"
WINDOW_SECONDS, WINDOW_TOKENS = 0.8, 10

_SPECIALS = [
    *("<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]", "[TOOL_RESULTS]"),
    *("[/TOOL_RESULTS]", "[TOOL_CALLS]", "[IMG]", "<pad>", "[IMG_BREAK]", "[IMG_END]", "[PREFIX]", "[MIDDLE]"),
    *("[SUFFIX]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]", "[TOOL_CONTENT]"),
]
_AUDIO_SPECIALS = {24: "[AUDIO]", 25: "[BEGIN_AUDIO]", 34: "[TRANSCRIBE]"}
_ENCODER = {"hidden_size": 48, "intermediate_size": 192, "num_hidden_layers": 2, "num_attention_heads": 3}
_ENCODER |= {"num_mel_bins": 20, "max_source_positions": 40}


def write_tekken(folder, content, window_seconds):
    """Adds Voxtral's special tokens and audio settings to a vocabulary."""
    names = dict(enumerate(_SPECIALS)) | _AUDIO_SPECIALS
    content["config"]["version"] = "v7"
    content["special_tokens"] = [
        {"rank": rank, "token_str": names.get(rank, f"<SPECIAL_{rank}>"), "is_control": True} for rank in range(35)
    ]
    spectrogram = {"num_mel_bins": 128, "hop_length": 160, "window_size": 400}
    content["audio"] = {"sampling_rate": 16000, "frame_rate": 12.5, "chunk_length_s": window_seconds}
    content["audio"]["audio_encoding_config"] = spectrogram
    (folder / "tekken.json").write_text(json.dumps(content))


def write_tiny_tekken(folder):
    tokens = [bytes([byte]) for byte in range(256)] + [bytes([a, b]) for a in b" aeio" for b in b"lnrstw"]
    config = {"pattern": r" ?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+|\s+", "num_vocab_tokens": len(tokens)}
    content = {
        "config": config | {"default_vocab_size": 320, "default_num_special_tokens": 40},
        "vocab": [
            {"rank": rank, "token_bytes": base64.b64encode(token).decode(), "token_str": None}
            for rank, token in enumerate(tokens)
        ],
    }
    write_tekken(folder, content, WINDOW_SECONDS)


def _write(folder, dtype, released_names=True, **audio):
    text = BASE | {"head_dim": 16, "bos_token_id": 1, "eos_token_id": 2}
    model = noisy_model(VOXTRAL, {"text_config": text, "audio_config": _ENCODER | audio, "audio_token_id": 24})
    with torch.no_grad():  # Their noise was scaled for their kernel size alone.
        for convolution in (model.model.audio_tower.conv1, model.model.audio_tower.conv2):
            convolution.weight /= convolution.in_channels**0.5
    model.to(dtype).save_pretrained(folder, save_original_format=released_names)
    write_tiny_tekken(folder)


TINY = {VOXTRAL: Tiny(_write)}
