"""The bytes that a step needs on each device, for chats that fill the context."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.sharding import Mesh
from ml_collections import ConfigDict

from sieve_jax.errors import UserError
from sieve_jax.memory import footprint
from sieve_jax.models.activations import backward_room
from sieve_jax.models.model import FEATURE_SHARE
from sieve_jax.models.packs import batch_sizes
from sieve_jax.models.spec import ModelSpec
from sieve_jax.parallel import sharding
from sieve_jax.runs.graph import roles_of, trained_in
from sieve_jax.training.batches import splits_rows

__all__ = ["SAMPLERS", "Budget", "Demand", "Devices"]

SAMPLERS = "agent", "teacher"  # The other roles give a verdict, in one forward pass.
# Trained, reference, gradient, a micro-batch's gradient, and Adam's two moments; then the weights
# and moments again, which the update keeps until it knows that the step was finite.
_TRAINED_COPIES = 9
_SCRATCH = "scratch"  # A model that has no shape until its step writes it, and is tiny.
_PACKED_WORKSPACE = 4_700_000_000  # What cuDNN takes to differentiate packed rows.


class Devices(NamedTuple):
    """Those of one host."""

    limit: float  # The bytes that JAX may use on each.
    number: int
    packs: bool  # Whether cuDNN takes rows end to end on them.

    @classmethod
    def of(cls, mesh: Mesh) -> "Devices | None":
        """None for CPUs, which have no limit."""
        limit, local = sharding.memory_limit(mesh), mesh.local_devices
        packs = float(getattr(local[0], "compute_capability", 0)) >= 9
        return cls(limit, len(local), packs) if limit else None


class Budget(NamedTuple):
    weights: int  # Of the step's models, with the frames that they have encoded.
    adapters: int  # Or whatever else is trained, with its gradients and the optimiser.
    sampling: int  # The KV cache, and the sampler's temporaries.
    scoring: int  # A forward pass of the verifier or the judge.
    update: int  # The activations of a micro-batch.

    @property
    def held(self) -> int:
        return self.weights + self.adapters

    @property
    def peak(self) -> int:
        """Each kind of work frees its memory before the next begins."""
        return self.held + max(self.sampling, self.scoring, self.update)


@dataclasses.dataclass(frozen=True)
class Demand:
    """What a config asks of some devices. A `runtime` below has no size left open."""

    config: ConfigDict
    devices: Devices
    # By role, the base models that finished or borrowed steps have, whatever the config names.
    bases: Mapping[str, str] = dataclasses.field(default_factory=dict)
    _shapes: Callable[[str], ModelSpec] = dataclasses.field(
        default_factory=lambda: functools.cache(footprint.shape_of)
    )

    @classmethod
    def here(cls, config: ConfigDict, bases: Mapping[str, str]) -> "Demand | None":
        """Of this host's devices. None for CPUs, where nothing is sized."""
        devices = Devices.of(sharding.make_mesh())
        return devices and cls(config, devices, bases)

    def knows(self, step: str) -> bool:
        """Whether the step has models, and their shapes can be had."""
        roles = roles_of(step, self.config)
        try:
            return bool(roles) and all(self.name(r) != _SCRATCH and self.spec(r) for r in roles)
        except UserError:  # Whatever loads or checks that model says why.
            return False

    def name(self, role: str) -> str:
        return self.bases.get(role) or self.config[role].model

    def spec(self, role: str) -> ModelSpec:
        return self._shapes(self.name(role))

    def size(self, role: str) -> int:
        return jnp.dtype(self.config[role].dtype).itemsize

    def context(self, role: str) -> int:
        return min(self.config.protocol.context, self.spec(role).decoder.context)

    def budget(self, step: str, runtime: Any) -> Budget:
        roles, trained = roles_of(step, self.config), trained_in(step)
        sampling = (self._sampling(role, runtime) for role in roles if role in SAMPLERS)
        scoring = (self._scoring(role, runtime) for role in roles if role not in SAMPLERS)
        return Budget(
            self._weights(roles, runtime),
            sum(self._trained(role, step, runtime) for role in roles),
            max(sampling, default=0) if step != "sft_agent" else 0,
            max(scoring, default=0),
            self._update(trained, runtime) if trained else 0,
        )

    def cache_bytes(self, role: str, runtime: Any) -> int:
        spec, size = self.spec(role).decoder, self.size(role)
        return footprint.cache_bytes(spec, runtime, size, self.context(role))

    def longest_alone(self, role: str, runtime: Any) -> int:
        """The most tokens of one row that a device differentiates. Replicas split longer rows."""
        context, count = self.context(role), self.devices.number
        if not splits_rows(self.spec(role).decoder, runtime, count, runtime.model_shards):
            return context
        return max(min(context, runtime.split_tokens), context * runtime.model_shards // count)

    def batch_sizes(self, role: str, runtime: Any, backward: bool) -> list[int]:
        """The tokens that a device's batches can have: a full micro-batch's, then longer rows'."""
        spec, size = self.spec(role).decoder, self.size(role)
        longest = self.longest_alone(role, runtime) if backward else self.context(role)
        packs = self.devices.packs or size == 4  # Blockwise attention takes packed rows anywhere.
        return batch_sizes(spec, runtime, self.devices.limit, size, longest, packs, backward)

    def _weights(self, roles: list[str], runtime: Any) -> int:
        """Roles with one base model share its weights and its frames."""
        frames = min(FEATURE_SHARE * self.devices.limit, runtime.feature_cache_gb * 2**30)
        distinct = {(self.name(role), self.size(role)): role for role in roles}
        return sum(
            footprint.weight_bytes(self.spec(role), size, runtime.model_shards) + int(frames)
            for (_, size), role in distinct.items()
        )

    def _trained(self, role: str, step: str, runtime: Any) -> int:
        if role not in ("agent", "verifier"):
            return 0
        spec, copies = self.spec(role), _TRAINED_COPIES if role == trained_in(step) else 1
        adapters = 4 * footprint.adapter_parameters(spec.decoder, self.config[role].lora.rank)
        if self.config[f"sft_{role}"].trains == "adapters":
            return copies * adapters
        decoder = footprint.weight_bytes(spec, 4, runtime.model_shards)
        return decoder + copies * adapters if step == "grpo" else copies * decoder

    def _sampling(self, role: str, runtime: Any) -> int:
        spec, size = self.spec(role), self.size(role)
        beside = footprint.sampler_bytes(spec, runtime, size, self.context(role))
        return self.cache_bytes(role, runtime) + footprint.frame_bytes(spec, size) + beside

    def _scoring(self, role: str, runtime: Any) -> int:
        tokens = self.batch_sizes(role, runtime, backward=False)[-1]
        return footprint.scoring_bytes(self.spec(role), tokens, self.size(role), runtime)

    def _update(self, role: str, runtime: Any) -> int:
        spec, size = self.spec(role), self.size(role)
        room = backward_room(runtime, self.devices.limit)
        split = splits_rows(spec.decoder, runtime, self.devices.number, runtime.model_shards)
        return _PACKED_WORKSPACE * (self.devices.packs and size == 2) + max(
            footprint.update_bytes(spec, tokens, size, runtime.model_shards, room, split)
            for tokens in self.batch_sizes(role, runtime, backward=True)
        )
