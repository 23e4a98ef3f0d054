"""The shape of an audio encoder like Whisper's, and how its frames become a decoder's tokens."""

from dataclasses import dataclass

from surefoot.checkpoint.config import Config


@dataclass(frozen=True)
class AudioConfig:
    token_id: int  # Stands in the prompt for each embedding.
    mel_bins: int
    frames: int  # In a window, which is all that the encoder sees at once.
    frames_per_token: int
    hidden_size: int
    intermediate_size: int
    num_layers: int
    num_heads: int

    @property
    def columns(self) -> int:
        """Of the spectrogram, in a window."""
        return 2 * self.frames

    @property
    def tokens(self) -> int:
        return self.frames // self.frames_per_token

    @property
    def interface(self) -> tuple[int, ...]:
        """Models that agree on this can be given the same prompt."""
        return self.token_id, self.mel_bins, self.frames, self.frames_per_token

    @classmethod
    def read(cls, config: Config, token_id: int) -> "AudioConfig":
        """Absent fields take the defaults of transformers' Voxtral."""
        config.require("activation_function", "gelu")
        config.require("scale_embedding", False)
        config.require("is_causal", False)
        config.refuse("per_layer_config")
        config = config.without("vocab_size", "head_dim", "num_key_value_heads")  # Saved, and never used.
        width_field = config.spelling("d_model", "hidden_size")
        inner_field = config.spelling("encoder_ffn_dim", "intermediate_size")
        width, inner = config.integer(width_field, 1280), config.integer(inner_field, 5120)
        heads = config.integer(config.spelling("encoder_attention_heads", "num_attention_heads"), 20)
        frames = config.integer("max_source_positions", 1500)
        if width % (2 * heads):
            raise config.error(width_field, f"which does not make {heads} heads of an even width. Fix the file.")
        if inner % width or frames % (inner // width):
            raise config.error(
                inner_field, f"which does not join {frames} frames of {width} into whole tokens. Fix the file."
            )
        return cls(
            token_id=token_id,
            mel_bins=config.integer("num_mel_bins", 128),
            frames=frames,
            frames_per_token=inner // width,
            hidden_size=width,
            intermediate_size=inner,
            num_layers=config.integer(config.spelling("encoder_layers", "num_hidden_layers"), 32),
            num_heads=heads,
        )
