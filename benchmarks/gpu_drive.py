"""Runs the product's own GRPO step on cards that cannot run, and records every call to them.

An array on a card is only a shape, so a few functions that touch arrays are replaced. Whatever
decides on batches, pages, kernels or programs is the product's.
"""

import contextlib
import dataclasses
import functools
import math
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import gpu_workload
import jax
import numpy as np
from gpu_compiler import Card
from gpu_replies import DECODE_LOOP, Decoded, ScriptedReplies
from jax.sharding import Mesh, NamedSharding
from ml_collections import ConfigDict

from sieve_jax.agent.model_policy import ModelPolicy
from sieve_jax.agent.protocol import Rules
from sieve_jax.cli.startup import GPU_MEMORY_FRACTION
from sieve_jax.models import images, kernels, weights
from sieve_jax.models.chat import Chat
from sieve_jax.models.hub import read_spec
from sieve_jax.models.lora import new_adapters
from sieve_jax.models.model import Model, assemble
from sieve_jax.parallel import sharding
from sieve_jax.parallel.programs import Program
from sieve_jax.sampling import attention
from sieve_jax.stages.grpo_step import grpo_learner, grpo_step
from sieve_jax.training import learner

__all__ = ["Call", "Step", "drive"]


@dataclasses.dataclass
class Call:
    program: Program
    arguments: tuple[Any, ...]
    variant: Any  # Equal for two calls that run the same program, on any card.
    stretch: int  # All cards wait for each other between two stretches.
    cards: list[int]
    decoded: Decoded | None = None

    def compile(self) -> Any:
        with _as_on_a_gpu():
            return self.program.lower(*self.arguments).compile()


@dataclasses.dataclass
class Step:
    agent: Model
    verifier: Model
    transcripts: list[Any]
    replies: int
    calls: list[Call]
    uploaded: int  # Bytes, from the host to any card.
    small_programs: int  # The environment's and the reward's, which ran on the CPU.
    limit: float  # The bytes that JAX may use of a card.


def drive(config: ConfigDict, devices: list[Any], card: Card, shuffled: bool = False) -> Step:
    """One step in which the filter keeps every group."""
    config.grpo.filter = False
    mesh, limit = sharding.make_mesh(1, devices), GPU_MEMORY_FRACTION * card.memory
    mock.patch.object(sharding, "memory_limit", lambda _: limit).start()  # For compiling too.
    script = ScriptedReplies(Rules.from_config(config), shuffled)
    cards, compiled = _Cards(devices, script), list[str]()

    def count(event: str, duration_secs: float, **about: Any) -> None:
        if event.endswith("backend_compile_duration") and about["fun_name"] != DECODE_LOOP:
            compiled.append(about["fun_name"])

    with cards.standing_in(), _as_on_a_gpu():
        agent, verifier = (_model(config, role, mesh) for role in ("agent", "verifier"))
        training: Any = _TrainingSet(gpu_workload.examples(config.grpo.examples))
        trainer, cards.uploaded = grpo_learner(agent, config), 0
        jax.monitoring.register_event_duration_secs_listener(count)
        grpo_step(0, trainer, verifier, agent.adapters, training, config)
    played = [e.transcript for e in script.episodes], sum(len(e.replies) for e in script.episodes)
    return Step(agent, verifier, *played, cards.calls, cards.uploaded, len(compiled), limit)


class _TrainingSet(list):
    @property
    def examples(self) -> list[Any]:
        return self


class _Array(jax.ShapeDtypeStruct):
    """An array on a card. The host reads it as zeros."""

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def __array__(self, *_: Any, **__: Any) -> np.ndarray:
        return np.zeros(self.shape, self.dtype)

    def __float__(self) -> float:
        return 0.0


class _Cards:
    """Takes the calls that would go to the cards. Replicas take turns, rather than a thread each."""

    def __init__(self, devices: list[Any], script: ScriptedReplies) -> None:
        self.calls: list[Call] = []
        self.uploaded = self._stretch = 0
        self._devices, self._script, self._results = devices, script, dict[Any, Any]()
        self._mesh = sharding.make_mesh(1, devices)
        self._running = self._mesh

    @contextlib.contextmanager
    def standing_in(self) -> Iterator[None]:
        patches, request = images.ImageProcessor.patches, ModelPolicy._request
        by_size: dict[int, Any] = {}

        def same_patches(processor: Any, picture: images.Picture) -> Any:
            if picture.max_pixels not in by_size:
                by_size[picture.max_pixels] = patches(processor, picture)
            return by_size[picture.max_pixels]

        stand_ins = [
            (Program, "__call__", lambda *given: self._call(*given)),
            (ModelPolicy, "_request", lambda p, e: self._script.note(request(p, e), p._chat)),
            (images.ImageProcessor, "patches", same_patches),
            (kernels, "kernel_error", lambda *_: 0),
            (attention, "cached_attention_error", lambda *_: 0),
            (learner, "optimiser_state", _optimiser_state),
            (sharding, "put", self._put),
            (sharding, "on_replica", _placed),
            (sharding, "to_replica", _placed),
            (sharding, "stack_replicas", _stacked),
            (sharding, "ThreadPoolExecutor", lambda _: contextlib.nullcontext(self)),
            (jax, "default_device", self._turn),
        ]
        with contextlib.ExitStack() as stack:
            for owner, name, stand_in in stand_ins:
                stack.enter_context(mock.patch.object(owner, name, stand_in))
            yield

    def map(self, work: Callable[[int], Any], replicas: Iterable[int]) -> list[Any]:
        self._stretch += 1
        done = list(map(work, replicas))
        self._stretch += 1
        return done

    @contextlib.contextmanager
    def _turn(self, device: Any) -> Iterator[None]:
        self._running = sharding.replicas(self._mesh)[self._devices.index(device)]
        yield
        self._running = self._mesh

    def _put(self, tree: Any, placed: NamedSharding) -> Any:
        self.uploaded += sum(x.nbytes for x in jax.tree.leaves(tree)) * placed.num_devices
        return jax.tree.map(lambda x: _Array(x.shape, x.dtype, sharding=placed), tree)

    def _call(self, program: Program, *arguments: Any) -> Any:
        leaves, structure = jax.tree.flatten(arguments)
        self.uploaded += sum(x.nbytes for x in leaves if isinstance(x, np.ndarray))
        made = program.name == "zeros" and program._function.__closure__
        shapes = tuple(map(_what_compiles, [*leaves, *(cell.cell_contents for cell in made or ())]))
        variant = program.name, structure, shapes, self._running.size
        if variant not in self._results:
            self._results[variant] = program.trace(*arguments).out_info
        cards = [self._devices.index(device) for device in self._running.devices.flat]
        self.calls.append(call := Call(program, arguments, variant, self._stretch, cards))
        everywhere = sharding.replicated(self._running)
        result = jax.tree.map(
            lambda x: _Array(x.shape, x.dtype, sharding=everywhere), self._results[variant]
        )
        if program.name != "decode":
            return result
        replies, call.decoded = self._script.decode(*arguments[2:])
        return result[0], replies


def _what_compiles(x: Any) -> Any:
    """An argument as far as it shapes the program."""
    if hasattr(x, "shape") and hasattr(x, "dtype") and not isinstance(x, np.dtype):
        return x.shape, x.dtype
    return x if isinstance(x, tuple | np.dtype) else type(x)


def _placed(tree: Any, replica: Mesh) -> Any:
    everywhere = sharding.replicated(replica)
    return jax.tree.map(lambda x: _Array(x.shape, x.dtype, sharding=everywhere), tree)


def _stacked(trees: list[Any], mesh: Mesh) -> Any:
    def stack(x: Any) -> _Array:
        return _Array((len(trees) * len(x), *x.shape[1:]), x.dtype, sharding=sharding.by_row(mesh))

    return jax.tree.map(stack, trees[0])


def _optimiser_state(trained: Any, mesh: Mesh) -> Any:
    return _placed(jax.eval_shape(learner.Optimiser().transform().init, trained), mesh)


def _as_on_a_gpu() -> Any:
    return mock.patch.object(jax, "default_backend", lambda: "gpu")


def _model(config: ConfigDict, role: str, mesh: Mesh) -> Model:
    settings = config[role]
    with tempfile.TemporaryDirectory() as name:
        gpu_workload.write_model_folder(Path(name), settings.model, Rules.from_config(config))
        spec = read_spec(Path(name) / "config.json")
        chat = Chat(Path(name), spec)

    def blank(_: str, shape: tuple[int, ...]) -> np.ndarray:
        return np.broadcast_to(np.zeros((), settings.dtype), shape)

    fill = functools.partial(weights._fill, spec, blank)
    model = assemble(spec, chat, fill, settings.dtype, mesh, config.runtime)
    return model.with_adapters(new_adapters(spec.decoder, 0, **settings.lora))
