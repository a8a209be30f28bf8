"""Each step's sizes, memory and hours on some cards, and the table of them that `doctor` prints."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax

from sieve_jax.diagnostics.cards import CARDS, Card, compile_only, nearest_card
from sieve_jax.diagnostics.compiled import compiled_budgets
from sieve_jax.diagnostics.fit import shortfall
from sieve_jax.diagnostics.hours import Typical, modelled_hours
from sieve_jax.errors import unknown
from sieve_jax.evidence.records import Example
from sieve_jax.memory.budget import Budget, Demand, Devices
from sieve_jax.memory.sizing import chosen, sized_runtime
from sieve_jax.parallel import sharding
from sieve_jax.parallel.process import GPU_MEMORY_FRACTION
from sieve_jax.runs.graph import path_to, roles_of

__all__ = ["Host", "describe_forecast", "forecast"]

_GIB = 2**30
_USUAL_CARD = "h100"


class Host(NamedTuple):
    devices: Devices
    card: Card  # Whose speed is assumed: the known one that is most like them.
    is_here: bool

    @classmethod
    def of(
        cls, card: str | None, card_gib: float | None, cards: int | None, shards: int = 0
    ) -> "Host":
        """That which the flags of these names describe. Without any it is this one, if it has cards."""
        if not (card or card_gib or cards) and (here := Devices.of(sharding.make_mesh())):
            memory, name = here.limit / GPU_MEMORY_FRACTION, jax.local_devices()[0].device_kind
            return cls(here, nearest_card(memory, name), True)
        if card and card.lower() not in CARDS:
            raise unknown("card", card, CARDS)
        like = CARDS[(card or _USUAL_CARD).lower()]
        if card_gib:
            like = (like if card else nearest_card(card_gib * _GIB))._replace(
                memory=card_gib * _GIB
            )
        limit = GPU_MEMORY_FRACTION * like.memory
        return cls(Devices(limit, cards or shards or 1, like.capability >= 9), like, False)


def forecast(
    demand: Demand, host: Host, examples: Sequence[Example], compiles: bool
) -> dict[str, Any]:
    """Of the steps up to `grpo` that use the devices. `examples` are the training split's."""
    config, limit = demand.config, demand.devices.limit
    steps = [step for step in path_to("grpo", config) if roles_of(step, config)]
    if not (
        runtimes := {step: sized_runtime(demand, step) for step in steps if demand.knows(step)}
    ):
        return {}
    budgets = {step: demand.budget(step, runtime) for step, runtime in runtimes.items()}
    typical, rows = Typical.of(examples, config), dict[str, dict[str, Any]]()
    for step, runtime in runtimes.items():
        hours = modelled_hours(demand, step, runtime, host.card, len(examples), typical)
        rows[step] = {
            "sizes": chosen(demand, step, runtime),
            "memory_gib": _in_gib(budgets[step]),
            "modelled_hours": round(hours, 2),
        }
    advice = shortfall(demand, list(runtimes))
    if compiles:
        native = host.is_here and jax.default_backend() == "gpu"
        devices = jax.local_devices() if native else compile_only(host.card, host.devices.number)
        for step, budget in compiled_budgets(demand, runtimes, devices).items():
            rows[step]["compiled_gib"] = _in_gib(budget)
            if budget.peak > limit and not advice:
                advice = (
                    f"The compiler finds that `{step}` needs more than was estimated. Set its "
                    "sizes under config.runtime lower than in the table."
                )
    neediest = max(budgets.values(), key=lambda budget: budget.peak)
    return {
        "card": host.card.name,
        "cards": host.devices.number,
        "modelled_card": not host.is_here,
        "examples": len(examples),
        "steps": rows,
        "memory_gib": _in_gib(neediest) | {"limit": round(limit / _GIB, 1)},
        "modelled_hours": round(sum(row["modelled_hours"] for row in rows.values()), 1),
        "fits": not advice,
        "advice": advice,
    }


def _in_gib(budget: Budget) -> dict[str, float]:
    sizes = {**budget._asdict(), "peak": budget.peak}
    return {name: round(size / _GIB, 1) for name, size in sizes.items()}


def describe_forecast(found: dict[str, Any]) -> Iterator[str]:
    whose = f"{found['card']} (not this machine's)" if found["modelled_card"] else "this machine's"
    limit, compiled = found["memory_gib"]["limit"], False
    yield f"{found['config']} on {found['cards']} x {whose}, with {limit} GiB usable on each:"
    yield f"  {'step':<16}{'estimated':>10}{'compiled':>10}{'hours':>7}  sizes"
    for step, row in found["steps"].items():
        peaks = [row.get(kind, {}).get("peak") for kind in ("memory_gib", "compiled_gib")]
        memory = "".join(f"{f'{peak} GiB' if peak else '-':>10}" for peak in peaks)
        sizes = " ".join(f"{name}={value}" for name, value in row["sizes"].items())
        compiled = bool(peaks[1])
        yield f"  {step:<16}{memory}{row['modelled_hours']:>7.1f}  {sizes}"
    if not found["fits"]:
        yield f"That does NOT fit. {found['advice']}"
    else:
        yield "Every step fits." + " --compile asks the compiler, in minutes." * (not compiled)
    yield (
        f"The {found['modelled_hours']} hours are modelled, not measured, for {found['examples']:,} "
        f"training examples at the speed of an {found['card']}. They leave out preparing videos, "
        "encoding frames, validation and scoring."
    )
