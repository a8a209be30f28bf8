"""Adapters as PEFT stores them: `adapter_config.json` and `adapter_model.safetensors`."""

from pathlib import Path

import numpy as np
import safetensors
import safetensors.numpy

from sieve_jax import files
from sieve_jax.errors import UserError
from sieve_jax.models.lora import Adapters, Lora, projection_shapes
from sieve_jax.models.spec import ModelSpec
from sieve_jax.models.weight_names import checkpoint_keys

__all__ = ["is_peft_adapter", "read_peft", "write_peft"]

_CONFIG, _WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_VARIANTS = ("use_dora", "use_rslora", "rank_pattern", "alpha_pattern", "modules_to_save")


def is_peft_adapter(folder: Path) -> bool:
    return (folder / _CONFIG).is_file()


def write_peft(folder: Path, adapters: Adapters, spec: ModelSpec, base_model: str) -> None:
    """`adapters` must be on the host."""
    tensors = {
        _key(spec, name, layer, half): np.asarray(matrix)
        for name, lora in adapters.items()
        for half, stack in (("A", lora.a), ("B", lora.b))
        for layer, matrix in enumerate(stack.get_value())
    }
    with files.atomic_write(folder / _WEIGHTS) as file:
        file.write(safetensors.numpy.save(tensors, {"format": "pt"}))
    first = next(iter(adapters.values()))
    # Bare names such as q_proj would match SmolVLM's vision tower too.
    targets = "|".join(
        _module(spec, name).replace(".", r"\.").replace("#", r"\d+") for name in adapters
    )
    config = {
        "peft_type": "LORA",
        "base_model_name_or_path": base_model,
        "r": first.a.shape[1],
        "lora_alpha": first.alpha,
        "lora_dropout": first.dropout,
        "target_modules": targets,
    }
    files.write_json(folder / _CONFIG, config)


def read_peft(folder: Path, spec: ModelSpec, dropout: float) -> Adapters:
    """Reads a plain LoRA on any of the language model's projections, in all of its layers."""
    config = files.read_json(folder / _CONFIG)
    if config.get("peft_type") != "LORA" or any(config.get(option) for option in _VARIANTS):
        raise UserError(f"{folder} is not a plain LoRA: it may set none of {', '.join(_VARIANTS)}.")
    try:
        tensors = safetensors.numpy.load_file(folder / _WEIGHTS)
    except (OSError, safetensors.SafetensorError) as error:
        raise UserError(f"Cannot read {folder / _WEIGHTS}: {error}.") from None

    def stack(name: str, half: str, shape: tuple[int, int]) -> np.ndarray:
        keys = [_key(spec, name, layer, half) for layer in range(spec.decoder.layers)]
        for key in keys:
            if key not in tensors or tensors[key].shape != shape:
                raise UserError(f"{folder} is for another model: it has no {key} of shape {shape}.")
        return np.stack([tensors.pop(key) for key in keys]).astype(np.float32)

    rank, alpha = config["r"], float(config["lora_alpha"])
    adapters = {
        name: Lora(
            stack(name, "A", (rank, inputs)), stack(name, "B", (outputs, rank)), alpha, dropout
        )
        for name, (inputs, outputs) in projection_shapes(spec.decoder).items()
        if _key(spec, name, 0, "A") in tensors
    }
    # An adapter that was never trained is zero, and may be left out.
    unused = [key for key, value in tensors.items() if ".lora_A." not in key and value.any()]
    if unused or not adapters:
        raise UserError(
            f"{folder} adapts {(unused or ['nothing'])[0]}. Only the projections of the "
            "language model's layers can be adapted."
        )
    return adapters


def _module(spec: ModelSpec, name: str) -> str:
    return checkpoint_keys(spec.family, f"decoder.layers.{name}.weight")[0].removesuffix(".weight")


def _key(spec: ModelSpec, name: str, layer: int, half: str) -> str:
    return f"base_model.model.{_module(spec, name).replace('#', str(layer))}.lora_{half}.weight"
