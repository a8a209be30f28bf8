"""Runs the product's own GRPO step on cards that cannot run, and records every call to them.

Arrays on a card are shapes. The decode loop alone really runs: on the CPU, around a stand-in for
the decoder that knows the script.
"""

import contextlib
import dataclasses
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import gpu_workload
import jax
import jax.numpy as jnp
import numpy as np
from gpu_compiler import Card
from jax.sharding import Mesh, NamedSharding
from ml_collections import ConfigDict

from sieve_jax.agent import model_policy
from sieve_jax.agent.episode import Episode
from sieve_jax.agent.protocol import Rules
from sieve_jax.models import decoding, images, kernels, sampler, scoring, sharding
from sieve_jax.models.cache import Cache
from sieve_jax.models.chat import Chat
from sieve_jax.models.lora import new_adapters
from sieve_jax.models.model import Model, assemble
from sieve_jax.models.spec import read_spec
from sieve_jax.models.weight_names import leaf_name
from sieve_jax.models.weights import abstract_weights
from sieve_jax.stages import grpo_step, learner
from sieve_jax.workflows.startup import GPU_MEMORY_FRACTION

__all__ = ["Call", "Step", "drive"]


@dataclasses.dataclass
class Call:
    name: str
    function: Any
    arguments: tuple[Any, ...]
    stretch: int
    cards: list[int]
    result: Any = None

    def compile(self) -> Any:
        with mock.patch.object(jax, "default_backend", lambda: "gpu"):
            return self.function.lower(*self.arguments).compile()


@dataclasses.dataclass
class Step:
    agent: Any = None
    verifier: Any = None
    calls: list[Call] = dataclasses.field(default_factory=list)
    episodes: dict[Episode, None] = dataclasses.field(default_factory=dict)
    uploaded: int = 0
    small_programs: int = 0


class _Training(list):
    examples = property(lambda self: self)


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class _Oracle:
    script: Any
    first: Any

    def __call__(self, inputs: Any, adapters: Any, attend: Any, cache: Any) -> Any:
        at = inputs.positions[..., 0] - self.first[:, None]
        return jnp.take_along_axis(self.script, at, 1, mode="clip"), cache

    def logits(self, hidden: Any) -> Any:
        return 100 * jax.nn.one_hot(hidden, gpu_workload.VOCABULARY)


def drive(config: ConfigDict, cards: list[Any], card: Card) -> Step:
    step, rules, mesh = Step(), Rules.from_config(config), sharding.make_mesh(1, cards)
    now: dict[str, Any] = {"stretch": 0, "cards": list(range(8))}
    scripts, compiles = {}, []
    config.grpo.filter = False

    def shaped(x: Any, placed: Any) -> Any:
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=placed)

    def record(name: str, function: Any, answer: Callable[..., Any]) -> Any:
        def call(*arguments: Any) -> Any:
            leaves = jax.tree.leaves(arguments)
            step.uploaded += sum(x.nbytes for x in leaves if isinstance(x, np.ndarray))
            kept = jax.tree.map(
                lambda x: shaped(x, None) if getattr(x, "nbytes", 0) > 2**18 else x, arguments
            )
            step.calls.append(Call(name, function, kept, now["stretch"], now["cards"]))
            step.calls[-1].result = result = answer(*arguments)
            return result

        return call

    def map_replicas(work: Any, items: Sequence[Any], mesh: Mesh) -> list[Any]:
        now["stretch"] += 1
        found: list[Any] = [None] * len(items)
        for i, replica in enumerate(sharding.replicas(mesh)[: len(items)]):
            now["cards"] = [i]
            found[i::8] = work(replica, list(items[i::8]))
        now.update(stretch=now["stretch"] + 1, cards=list(range(8)))
        return found

    real_decode, real_request = decoding.decode, model_policy.ModelPolicy._request

    def request(policy: Any, episode: Episode) -> Any:
        made = real_request(policy, episode)
        first = np.float32(np.random.default_rng([*made.seed, len(made.prompt)]).random())
        reply = step.agent.chat.reply(gpu_workload.scripted_reply(episode, rules))
        scripts[len(made.prompt) - 1, first], step.episodes[episode] = reply, None
        return made

    def decode(_: Any, __: Any, cache: Any, rows: Any, sayable: Any, *rest: Any) -> Any:
        script = np.zeros(rows.uniforms.shape, np.int32)
        for row, key in enumerate(zip(rows.place, rows.uniforms[:, 0], strict=True)):
            script[row, : len(scripts.get(key, ()))] = scripts.get(key, ())
        oracle, sayable = _Oracle(script, rows.position), sayable[: gpu_workload.VOCABULARY]
        return cache, *jax.device_get(real_decode(oracle, {}, None, rows, sayable, *rest)[1:])

    def from_replicas(blocks: Any, mesh: Mesh) -> Any:
        step.uploaded += sum(x.nbytes for x in jax.tree.leaves(blocks))
        return jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(
                (8 * len(x), *x.shape[1:]), x.dtype, sharding=sharding.by_row(mesh)
            ),
            blocks[0],
        )

    def tower(tower: Any, patches: Any) -> Any:
        return np.zeros((len(patches.pixels), patches.pixels.shape[1] // 4, 1, 1), jnp.bfloat16)

    def inputs(model: Model, spans: Any, rows: int, length: int, replica: Mesh) -> Any:
        shown = [p.picture for t, a, b in spans for p in t.pictures if p.start < b and p.stop > a]
        model.images.features(shown, replica)
        shape = rows, length, 1 + len(model.spec.tower.taps), model.spec.decoder.width
        ids, where = np.zeros((rows, length), np.int32), np.zeros((rows, length, 3), np.int32)
        return decoding.Inputs._make(
            (ids, where, np.broadcast_to(jnp.bfloat16.dtype.type(0), shape))
        )

    real_accumulator, real_patches, patches = learner.accumulator, images.ImageProcessor.patches, {}
    terms = dict.fromkeys(("loss", "kl", "clip_fraction", "entropy", "sampler_gap"), 0.0)

    def cached_patches(processor: Any, picture: Any) -> Any:
        if picture.max_pixels not in patches:
            patches[picture.max_pixels] = real_patches(processor, picture)
        return patches[picture.max_pixels]

    def verdicts(*given: Any) -> Any:
        return np.zeros(len(given[3]), int), np.zeros((len(given[3]), 2))

    limit = {"bytes_limit": GPU_MEMORY_FRACTION * card.memory}
    replaced = [
        (sharding, "map_replicas", map_replicas),
        (sharding, "from_replicas", from_replicas),
        (sharding, "local_rows", lambda x: np.zeros(x.shape)),
        (sharding, "put", lambda tree, placed: jax.tree.map(lambda x: shaped(x, placed), tree)),
        (
            sharding,
            "on_replica",
            lambda tree, replica: jax.tree.map(
                lambda x: shaped(x, NamedSharding(replica, x.sharding.spec)), tree
            ),
        ),
        (type(cards[0]), "memory_stats", lambda _: limit),
        (kernels, "kernel_error", lambda *_: 0),
        (Model, "inputs", inputs),
        (images.ImageProcessor, "patches", cached_patches),
        (images, "_run_tower", record("tower", images._run_tower, tower)),
        (model_policy.ModelPolicy, "_request", request),
        (sampler, "empty_cache", record("zeros", None, lambda like: Cache(like, like))),
        (sampler, "copy_page", record("copy_page", None, lambda cache, *_: cache)),
        (decoding, "prefill", record("prefill", decoding.prefill, lambda *given: given[2])),
        (decoding, "decode", record("decode", decoding.decode, decode)),
        (scoring, "_next_token", record("verify", scoring._next_token, verdicts)),
        (learner, "optimiser_state", lambda *_: None),
        (learner, "_zeros", record("zeros", None, lambda tree: tree)),
        (learner, "apply", record("apply", None, lambda trained, state, *_: (trained, state, 1))),
        (learner, "_logps", record("logps", None, lambda *given: given[2].generated)),
        (
            learner,
            "accumulator",
            lambda *key: record("update", real_accumulator(*key), lambda grads, *_: (grads, terms)),
        ),
    ]

    def listen(event: str, duration_secs: float, fun_name: str = "", **_: Any) -> None:
        if event.endswith("backend_compile_duration") and fun_name != "jit(decode)":
            compiles.append(fun_name)

    with contextlib.ExitStack() as stack:
        for owner, name, stand_in in replaced:
            stack.enter_context(mock.patch.object(owner, name, stand_in))
        step.agent, step.verifier = (_model(config, r, mesh) for r in ("agent", "verifier"))
        training: Any = _Training(gpu_workload.examples(config.grpo.examples))
        jax.monitoring.register_event_duration_secs_listener(listen)
        trainer = grpo_step.grpo_learner(step.agent, config)
        grpo_step.grpo_step(0, trainer, step.verifier, step.agent.adapters, training, config)
    step.small_programs = len(compiles)
    return step


def _model(config: ConfigDict, role: str, mesh: Mesh) -> Model:
    settings = config[role]
    with tempfile.TemporaryDirectory() as name:
        gpu_workload.write_model_folder(Path(name), settings.model, Rules.from_config(config))
        spec = read_spec(Path(name) / "config.json")
        chat = Chat(Path(name), spec)

    def place(path: Any, leaf: Any) -> Any:
        placed = sharding.sharding_of(leaf_name(path), leaf.shape, mesh)
        return jax.ShapeDtypeStruct(leaf.shape, settings.dtype, sharding=placed)

    weights = jax.tree.map_with_path(place, abstract_weights(spec))
    model = assemble(spec, chat, weights, settings.dtype, mesh, config.runtime)
    return model.with_adapters(new_adapters(spec.decoder, 0, **settings.lora))
