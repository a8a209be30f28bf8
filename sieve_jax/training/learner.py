"""The sharded update that all stages share: a jitted accumulate, and a jitted apply.

Each replica adds up the gradients of its own micro-batches. They meet once an update, in a sum.
Long rows and long groups are first split between all of a host's replicas.
"""

import collections
import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from sieve_jax.errors import UserError
from sieve_jax.models.activations import activations_kept, backward_room
from sieve_jax.models.kernels import Kernel
from sieve_jax.models.lora import Adapters
from sieve_jax.models.model import Model
from sieve_jax.models.packs import Packer, Whole
from sieve_jax.parallel import hosts, sharding
from sieve_jax.parallel.programs import compiles_ahead
from sieve_jax.training import programs
from sieve_jax.training.batches import Batch, Row, build, can_split, share_out, target_places
from sieve_jax.training.programs import Loss, Optimiser, Part, Recipe, accumulate, join, split

__all__ = ["Learner"]

Terms = dict[str, float]  # Of a loss, by name.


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
        self.optimiser_state = programs.optimiser_state(self.trained, model.mesh)
        self._views: dict[Mesh, Part] = {}  # Of the frozen part.
        self._compiled: set[tuple[Mesh, Any]] = set()  # The shapes that each is ready for.

    @property
    def model(self) -> Model:
        decoder, adapters = join(self.trained, self._frozen)
        return dataclasses.replace(self._model, decoder=decoder, adapters=adapters)

    def update(
        self, rows: Sequence[Row], optimiser: Optimiser, parameters: Any = None
    ) -> dict[str, float]:
        """One optimiser step. One whose loss or gradient is not finite changes nothing."""
        grads, terms = self.gradients(rows, parameters)
        trained, state, norm = programs.apply(self.trained, self.optimiser_state, grads, optimiser)
        finite = np.isfinite([float(norm), terms["loss"]]).all()
        if finite:
            self.trained, self.optimiser_state = trained, state
        return terms | {"grad_norm": float(norm), "non_finite": float(not finite)}

    def gradients(
        self, rows: Sequence[Row], parameters: Any = None
    ) -> tuple[Part, dict[str, float]]:
        """The gradient and the terms of the weighted loss, summed over every process's rows."""
        mesh = self._model.mesh
        together, shares = share_out(self._model, rows)
        start, terms = None, list[Terms]()
        if together:
            start, terms = self._accumulate(rows, together, sharding.host_mesh(mesh), parameters)
        first = sharding.replicas(mesh)[0]

        def alone(replica: Mesh, share: dict[int, Whole]) -> tuple[Part, list[Terms]]:
            # Every replica has the gradient of what they split, and one of them goes on from it.
            so_far = sharding.on_replica(start, replica) if replica == first else None
            return self._accumulate(rows, share, replica, parameters, so_far)

        grads, more = zip(*sharding.map_replicas(alone, shares, mesh), strict=True)
        totals = _sum_over_hosts([*terms, *itertools.chain(*more)])
        return programs.sum_replicas(grads, self.trained, mesh), totals

    def _accumulate(
        self,
        rows: Sequence[Row],
        share: dict[int, Whole],
        mesh: Mesh,
        parameters: Any,
        grads: Part | None = None,
    ) -> tuple[Part, list[Terms]]:
        """Adds the gradients of a share of `rows` to `grads`. Gives each micro-batch's terms too."""
        trained, found = sharding.on_replica(self.trained, mesh), list[Any]()
        grads = grads or programs.zeros_like(trained)
        if not share:
            return grads, found
        self._compile_ahead(mesh, rows[0], max(len(w.tokens) for w in share.values()), parameters)
        for pack in self._packer(mesh)(share):
            batch = build(self._model, pack, rows, mesh)
            grads, terms = accumulate(grads, *self._arguments(trained, batch, mesh, parameters))
            found.append(terms)
            jax.block_until_ready(found[-2:-1])  # Stay one batch ahead of the device, no more.
        return grads, jax.tree.map(float, jax.device_get(found))

    def _arguments(self, trained: Part, batch: Batch, mesh: Mesh, parameters: Any) -> Any:
        """Those of `accumulate`, after the gradient so far."""
        model = self._model
        if mesh not in self._views:
            self._views[mesh] = sharding.on_replica(self._frozen, mesh)
        room = backward_room(model.runtime, sharding.memory_limit(mesh))
        (shards, tokens), size = batch.targets.shape, model.images.dtype.itemsize
        recipe = Recipe(
            self._loss,
            Kernel.on(model.kernel, mesh),
            keep=activations_kept(model.spec.decoder, tokens, room, size, shards > 1),
            specs=tuple(x.sharding.spec for x in jax.tree.leaves(trained)),
        )
        policy = model.chat.allowed_tokens, self._temperature
        return trained, self._views[mesh], batch, *policy, parameters, recipe

    def _packer(self, mesh: Mesh) -> Packer:
        peers = self._model.mesh.shape["data"] // mesh.shape["data"]
        return Packer(self._model, mesh, self._batch, backward=True, peers=peers)

    def logps(self, rows: Sequence[Row], adapters: Adapters | None = None) -> list[np.ndarray]:
        """Each row's log-probs of its generated tokens, without dropout.

        The rows are batched as for their gradient, so that the two round alike.
        """
        model = self.model
        weights = model.decoder, model.adapters if adapters is None else adapters

        def work(mesh: Mesh, share: dict[int, Whole]) -> dict[int, np.ndarray]:
            own, found = sharding.on_replica(weights, mesh), []
            fixed = model.chat.allowed_tokens, self._temperature, Kernel.on(model.kernel, mesh)
            packs = self._packer(mesh)(share)
            for pack in packs:
                found.append(programs.logps_of(*own, build(model, pack, rows, mesh), *fixed))
                jax.block_until_ready(found[-2:-1])
            return {
                number: logps.ravel()[places]
                for pack, logps in zip(packs, jax.device_get(found), strict=True)
                for number, places in target_places(pack, rows).items()
            }

        together, shares = share_out(model, rows)
        found = work(sharding.host_mesh(model.mesh), together) if together else {}
        for each in sharding.map_replicas(work, [share for share in shares if share], model.mesh):
            found |= each
        return [found[number] for number in range(len(rows))]

    def compile_ahead(self, like: Row, longest: int, parameters: Any = None) -> None:
        """Starts compiling for long groups of such rows, none of over `longest` tokens."""
        mesh = self._model.mesh
        mesh = sharding.host_mesh(mesh) if can_split(self._model) else sharding.replicas(mesh)[0]
        self._compile_ahead(mesh, like, longest, parameters)

    def _compile_ahead(self, mesh: Mesh, like: Row, longest: int, parameters: Any) -> None:
        for blank in self._packer(mesh).blanks(longest) if compiles_ahead() else ():
            if (mesh, blank.shape) not in self._compiled:
                self._compiled.add((mesh, blank.shape))
                trained = sharding.on_replica(self.trained, mesh)
                batch = build(self._model, blank, [like], mesh)
                accumulate.compile_ahead(
                    trained, *self._arguments(trained, batch, mesh, parameters)
                )


def _sum_over_hosts(found: list[Terms]) -> Terms:
    totals = collections.defaultdict[str, float](float)
    for terms in itertools.chain(*hosts.gather(found)):
        for name, value in terms.items():
            totals[name] += value
    return dict(totals)
