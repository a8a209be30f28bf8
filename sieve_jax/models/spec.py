"""A checkpoint's shape, as `hub.read_spec` finds it in `config.json`."""

import dataclasses

__all__ = ["DecoderSpec", "ModelSpec", "TowerSpec"]


@dataclasses.dataclass(frozen=True)
class DecoderSpec:
    layers: int
    width: int
    mlp: int
    heads: int
    kv_heads: int
    head_size: int
    vocabulary: int
    context: int
    rope_theta: float
    norm_eps: float
    tied: bool
    attention_bias: bool
    head_norm: bool  # Qwen3 normalises each head's queries and keys.
    rope_sections: tuple[int, ...]  # M-RoPE's frequencies for time, height and width; or none.
    image_token: int


@dataclasses.dataclass(frozen=True)
class TowerSpec:
    layers: int
    width: int
    mlp: int
    heads: int
    patch: int
    patch_frames: int  # Qwen's patches span time, so a still image is repeated.
    merge: int  # A token stands for merge x merge patches.
    table_side: int  # Of the square table of learned positions.
    norm_eps: float
    taps: tuple[int, ...]  # The layers that DeepStack reads.


@dataclasses.dataclass(frozen=True)
class ModelSpec:
    family: str
    decoder: DecoderSpec
    tower: TowerSpec
