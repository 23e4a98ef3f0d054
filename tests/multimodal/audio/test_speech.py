"""The features and the encoder on speech, with the weights of a trained Whisper. espeak-ng does the speaking."""

import os
import shutil
import subprocess

import numpy as np
import pytest
import torch
from transformers import WhisperFeatureExtractor, WhisperForConditionalGeneration, WhisperTokenizer

from support.audio import saying, sound
from support.engines import client_of, engine_for, params, play
from support.families.building import BASE, noisy_model
from support.families.voxtral import VOXTRAL, write_tiny_tekken
from surefoot.layers import audio_encoder
from surefoot.multimodal.audio.decoding import decode
from surefoot.multimodal.audio.mel import log_mel

WHISPER = "openai/whisper-tiny"
SENTENCE = "The weather is nice today, and we are going to the park."


@pytest.fixture(scope="module")
def speech():
    if not shutil.which("espeak-ng") and not os.environ.get("SUREFOOT_REQUIRE_SPEECH"):
        pytest.skip("espeak-ng is not installed")
    return subprocess.run(
        ["espeak-ng", "-v", "en-us", "-s", "150", "--stdout", SENTENCE], capture_output=True, check=True
    ).stdout


def their_features(samples, bins):
    padding = {"padding": True, "truncation": False, "pad_to_multiple_of": 480_000}
    return WhisperFeatureExtractor(feature_size=bins)(samples, sampling_rate=16000, **padding).input_features[0]


def test_the_features_of_two_windows(speech):
    spoken = decode(speech, 16000, 480_000)
    samples = np.concatenate([spoken, sound(60 - 2 * len(spoken) / 16000) / 100, spoken[::-1]])
    np.testing.assert_allclose(log_mel(samples, 6000, 128).T, their_features(samples, 128), atol=1e-4, rtol=0)


def test_the_encoder(speech, tmp_path, monkeypatch):
    whisper = WhisperForConditionalGeneration.from_pretrained(WHISPER, dtype=torch.float32)
    audio = {"hidden_size": 384, "intermediate_size": 1536, "num_hidden_layers": 4, "num_attention_heads": 6}
    model = noisy_model(
        VOXTRAL, {"text_config": BASE, "audio_config": audio | {"num_mel_bins": 80}, "audio_token_id": 24}
    )
    model.model.audio_tower.load_state_dict(whisper.model.encoder.state_dict())
    model.save_pretrained(tmp_path)
    write_tiny_tekken(tmp_path)
    frames, run = [], audio_encoder.final_norm

    def keeping_frames(*arguments):
        frames.append(run(*arguments))
        return frames[-1]

    monkeypatch.setattr(audio_encoder, "final_norm", keeping_frames)
    with engine_for(tmp_path, enforce_eager=True) as engine:
        play(
            engine,
            [(client_of(engine).inputs.encode_chat(engine.tokenizer.read_chat(saying(speech))), params(max_tokens=1))],
        )
        found = frames[-1].cpu()[None]
    with torch.no_grad():
        features = torch.tensor(their_features(decode(speech, 16000, 480_000), 80))
        expected = whisper.model.encoder(features[None])
    torch.testing.assert_close(found, expected.last_hidden_state, atol=2e-3, rtol=0)
    expected.last_hidden_state = found
    (written,) = whisper.generate(encoder_outputs=expected, language="en", max_new_tokens=30)
    text = WhisperTokenizer.from_pretrained(WHISPER).decode(written, skip_special_tokens=True)
    assert "going to the park" in text  # So small a model mishears some of this voice.
