"""The sharded update that all stages share: a jitted accumulate, and a jitted apply.

Each replica adds up the gradients of its own micro-batches. They meet once an update, in a sum.
A row too long for one replica is first split between all of a host's.
"""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh
from jaxtyping import Array

from sieve_jax.errors import UserError
from sieve_jax.models.activations import activations_kept
from sieve_jax.models.decoder import Decoder
from sieve_jax.models.kernels import Kernel
from sieve_jax.models.lora import Adapters
from sieve_jax.models.model import Model
from sieve_jax.models.scoring import Scores, score_tokens
from sieve_jax.parallel import hosts, sharding
from sieve_jax.parallel.programs import Program, program
from sieve_jax.training.batches import Batch, MicroBatch, Row, build, deal, is_split, micro_batches

__all__ = ["Learner", "Optimiser", "join", "split"]

# (one row's scores, that row of the batch, parameters) -> terms by name, among them "loss".
# One that trains the entropy has a true attribute `entropy_gradient`.
Loss = Callable[[Scores, Batch, Any], dict[str, Array]]


class Optimiser(NamedTuple):
    """AdamW after a norm clip. These are arguments of `apply`, so a sweep compiles it once."""

    learning_rate: float = 0.0
    weight_decay: float = 0.0
    max_grad_norm: float = 1.0

    def transform(self) -> optax.GradientTransformation:
        return optax.chain(
            optax.clip_by_global_norm(self.max_grad_norm),
            optax.adamw(self.learning_rate, weight_decay=self.weight_decay),
        )


class Part(NamedTuple):
    """The trained or the frozen part of a model. Each field is None in one of the two."""

    decoder: Decoder | None
    adapters: Adapters | None


def split(model: Model, trains: str) -> tuple[Part, Part]:
    """The part that `trains` names, "adapters" or "decoder", and the rest."""
    parts = Part(model.decoder, None), Part(None, model.adapters)
    return parts if trains == "decoder" else (parts[1], parts[0])


def join(one: Part, other: Part) -> tuple[Any, Any]:
    decoder, adapters = (b if a is None else a for a, b in zip(one, other, strict=True))
    return decoder, adapters


class Learner:
    """A model in training, with its optimiser's state."""

    def __init__(
        self, model: Model, trains: str, loss: Loss, batch: int, temperature: float = 1.0
    ) -> None:
        """`batch` is the most rows that an update has."""
        if trains == "decoder" and model.images.dtype != jnp.float32:
            raise UserError("Training a whole decoder needs its model's dtype to be float32.")
        self._model, self._loss, self._batch, self._temperature = model, loss, batch, temperature
        self.trained, self._frozen = split(model, trains)
        self.optimiser_state = optimiser_state(self.trained, model.mesh)

    @property
    def model(self) -> Model:
        decoder, adapters = join(self.trained, self._frozen)
        return dataclasses.replace(self._model, decoder=decoder, adapters=adapters)

    def gradients(
        self, rows: Sequence[Row], parameters: Any = None
    ) -> tuple[Part, dict[str, float]]:
        """The gradient and the terms of the weighted loss, summed over every process's rows."""
        model, batches = self._model, micro_batches(self._model, rows, self._batch, backward=True)
        whole = [batch for batch in batches if not is_split(model, batch)]
        first, shared, found = sharding.replicas(model.mesh)[0], None, list[Any]()
        if long := [batch for batch in batches if is_split(model, batch)]:
            kernel = Kernel(model.kernel, sharding.host_mesh(model.mesh), splits_rows=True)
            shared, found = self._accumulate(long, kernel, parameters)

        def work(replica: Mesh, shares: list[list[MicroBatch]]) -> list[tuple[Part, list[Any]]]:
            # Every replica has the long rows' gradient, and one of them goes on from it.
            start = sharding.on_replica(shared, replica) if replica == first else None
            return [self._accumulate(shares[0], Kernel(model.kernel, replica), parameters, start)]

        done = sharding.map_replicas(work, deal(model, whole), model.mesh)
        found += [terms for _, each in done for terms in each]
        totals = collections.defaultdict[str, float](float)
        for terms in itertools.chain(*hosts.gather(found)):
            for name, value in terms.items():
                totals[name] += value
        stacked = sharding.stack_replicas([grads for grads, _ in done], model.mesh)
        return _summer(_placement(self.trained))(stacked), dict(totals)

    def _accumulate(
        self, batches: list[MicroBatch], kernel: Kernel, parameters: Any, grads: Part | None = None
    ) -> tuple[Part, list[dict[str, float]]]:
        """Adds the batches' gradients to `grads`, on the kernel's mesh. Gives each one's terms too."""
        trained, frozen = sharding.on_replica((self.trained, self._frozen), kernel.mesh)
        step, found = accumulator(self._loss, kernel, _placement(trained)), []
        grads = grads or _zero_maker(_placement(trained))(trained)
        fixed = self._model.chat.allowed_tokens, self._temperature, parameters
        for batch in batches:
            built = build(self._model, batch, kernel.mesh)
            grads, terms = step(grads, trained, frozen, built, fixed)
            found.append(terms)
            jax.block_until_ready(found[-2:-1])  # Build one batch ahead of the device, no more.
        return grads, jax.tree.map(float, jax.device_get(found))

    def update(
        self, rows: Sequence[Row], optimiser: Optimiser, parameters: Any = None
    ) -> dict[str, float]:
        """One optimiser step. One whose loss or gradient is not finite changes nothing."""
        grads, terms = self.gradients(rows, parameters)
        trained, state, norm = apply(self.trained, self.optimiser_state, grads, optimiser)
        finite = np.isfinite([float(norm), terms["loss"]]).all()
        if finite:
            self.trained, self.optimiser_state = trained, state
        return terms | {"grad_norm": float(norm), "non_finite": float(not finite)}

    def logps(self, rows: Sequence[Row], adapters: Adapters | None = None) -> list[np.ndarray]:
        """Each row's log-probs of its generated tokens, without dropout."""
        model = self.model
        weights = model.decoder, model.adapters if adapters is None else adapters

        def work(replica: Mesh, shares: list[list[MicroBatch]]) -> list[dict[int, np.ndarray]]:
            own, found = sharding.on_replica(weights, replica), []
            fixed = model.chat.allowed_tokens, self._temperature, Kernel(model.kernel, replica)
            for batch in shares[0]:
                found.append(_logps(*own, build(model, batch, replica), *fixed))
                jax.block_until_ready(found[-2:-1])
            return [
                {
                    index: logps[row.transcript.generated]
                    for batch, result in zip(shares[0], jax.device_get(found), strict=True)
                    for (index, row), logps in zip(batch.rows.items(), result, strict=False)
                }
            ]

        batches = micro_batches(model, rows, self._batch, backward=False)
        found = collections.ChainMap(*sharding.map_replicas(work, deal(model, batches), model.mesh))
        return [found[index] for index in range(len(rows))]


def optimiser_state(trained: Part, mesh: Mesh) -> Any:
    state = Optimiser().transform().init(trained)
    return jax.tree.map(
        lambda x: x if x.ndim else sharding.put(x, sharding.replicated(mesh)), state
    )


@functools.cache
def accumulator(loss: Loss, kernel: Kernel, placement: tuple[Any, Any]) -> Any:
    """The jitted step that adds one micro-batch's gradient. `placement` is `_placement(trained)`."""

    def accumulate(grads: Part, trained: Part, frozen: Part, batch: Batch, fixed: Any) -> Any:
        allowed_tokens, temperature, parameters = fixed
        batch = batch._replace(inputs=batch.inputs.by_row())

        def weighted(trained: Part) -> tuple[Array, dict[str, Array]]:
            decoder, adapters = join(trained, frozen)
            tokens = batch.generated.size // kernel.mesh.shape["data"]
            limit, size = sharding.memory_limit(kernel.mesh), decoder.norm.weight.dtype.itemsize
            scores = score_tokens(
                decoder, adapters, batch.inputs, batch.generated, allowed_tokens, temperature, kernel,
                batch.dropout_seed, activations_kept(decoder.spec, tokens, limit, size),
                getattr(loss, "entropy_gradient", False),
            )  # fmt: skip
            terms = jax.vmap(loss, in_axes=(0, 0, None))(scores, batch, parameters)
            terms = {name: (batch.weight * value).sum() for name, value in terms.items()}
            return terms["loss"], terms

        new, terms = jax.grad(weighted, has_aux=True)(trained)
        return optax.tree.add(grads, new), terms

    like_trained, everywhere = jax.tree.unflatten(*placement), sharding.replicated(kernel.mesh)
    rows = everywhere if kernel.splits_rows else sharding.by_row(kernel.mesh)
    return Program(
        accumulate,
        in_shardings=(like_trained, like_trained, None, rows, everywhere),
        out_shardings=(like_trained, everywhere),
        donate_argnums=0,
    )


@program()
def apply(trained: Part, state: Any, grads: Any, optimiser: Optimiser) -> tuple[Any, Any, Array]:
    """Elementwise but for the norm, so each result is sharded as its argument is."""
    updates, state = optimiser.transform().update(grads, state, trained)
    return optax.apply_updates(trained, updates), state, optax.tree.norm(grads)


def _placement(tree: Any) -> tuple[Any, Any]:
    """The shardings of a tree's arrays, in a form that can key a cache."""
    leaves, structure = jax.tree.flatten(tree)
    return structure, tuple(leaf.sharding for leaf in leaves)


@functools.cache
def _zero_maker(placement: tuple[Any, Any]) -> Program:
    return Program(optax.tree.zeros_like, out_shardings=jax.tree.unflatten(*placement))


@functools.cache
def _summer(placement: tuple[Any, Any]) -> Program:
    """The all-reduce, of what `sharding.stack_replicas` gives."""
    replicas = placement[1][0].mesh.shape["data"]

    def sum_replicas(stacked: Part) -> Part:
        return jax.tree.map(lambda x: x.reshape(replicas, -1, *x.shape[1:]).sum(0), stacked)

    return Program(sum_replicas, out_shardings=jax.tree.unflatten(*placement))


@program(static_argnames="kernel")
def _logps(
    decoder: Decoder,
    adapters: Adapters,
    batch: Batch,
    allowed_tokens: Array,
    temperature: float,
    kernel: Kernel,
) -> Array:
    return score_tokens(
        decoder, adapters, batch.inputs, batch.generated, allowed_tokens, temperature, kernel
    ).logp
