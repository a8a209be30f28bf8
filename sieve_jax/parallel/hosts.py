"""Several processes on one mesh: who takes which items, and how they pool small results."""

import contextlib
import json
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils
from tqdm import tqdm

from sieve_jax.errors import AlreadyReported, UserError

__all__ = [
    "failing_together", "gather", "gather_shares", "is_lead", "map_shared", "on_lead", "progress",
    "share",
]  # fmt: skip

_Item = TypeVar("_Item")


def is_lead() -> bool:
    """Whether this is the one process that writes files and logs."""
    return jax.process_index() == 0


def progress(name: str, total: int, initial: int = 0) -> tqdm:
    """A progress bar on the lead process. Into a file, it draws twice a minute."""
    interval = 0.5 if sys.stderr.isatty() else 30
    return tqdm(
        desc=name, total=total, initial=initial, mininterval=interval, disable=not is_lead()
    )


def share(items: Sequence[_Item]) -> Sequence[_Item]:
    """This process's part of items that every process lists alike."""
    return items[jax.process_index() :: jax.process_count()]


def gather(value: Any) -> list[Any]:
    """Every process's JSON-like value, by process. All must call it, so it is a barrier too."""
    if jax.process_count() == 1:
        return [value]
    data = json.dumps(value).encode()
    longest = int(multihost_utils.process_allgather(np.int32(len(data))).max())
    # Padding to a power of two bounds the compiles, and JSON ignores trailing spaces.
    padded = np.frombuffer(data.ljust(1 << longest.bit_length()), np.uint8)
    return [json.loads(row.tobytes()) for row in multihost_utils.process_allgather(padded)]


def gather_shares(results: Sequence[Any]) -> list[Any]:
    """Undoes `share`: one JSON-like result an item, back in the items' order."""
    shares = gather(list(results))
    return [shares[i % len(shares)][i // len(shares)] for i in range(sum(map(len, shares)))]


def map_shared(
    work: Callable[[Sequence[_Item]], Sequence[Any]], items: Sequence[_Item], chunk: int, name: str
) -> list[Any]:
    """Has each process work through its share, a chunk at a time, and pools the results."""
    results: list[Any] = []
    mine = share(items)
    with failing_together(), progress(name, len(mine)) as bar:
        for start in range(0, len(mine), chunk):
            results += work(mine[start : start + chunk])
            bar.update(len(results) - start)
    return gather_shares(results)


@contextlib.contextmanager
def failing_together() -> Iterator[None]:
    """Around work that each process does alone: a user's mistake on one stops them all."""
    try:
        yield
    except UserError:
        gather(True)
        raise
    if any(gather(False)):
        raise AlreadyReported


def on_lead(work: Callable[[], object]) -> None:
    """Runs `work` on the lead process while the others wait. A user's mistake stops them all."""
    if is_lead():
        try:
            work()
        except (UserError, OSError):
            gather(True)
            raise
    if gather(False)[0]:
        raise AlreadyReported
