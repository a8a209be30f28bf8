"""An audit of what XLA's GPU compiler makes: a program's structure, and not its time."""

import collections
import math
import re
from collections.abc import Iterator
from typing import NamedTuple

_OPERATIONS = {"fusion", "custom-call", "copy"}
_ONLY_MOVE = {
    *("bitcast", "concatenate", "constant", "copy", "dynamic-slice", "gather"),
    *("get-tuple-element", "parameter", "reshape", "slice", "transpose", "tuple"),
}
_INDEX_BYTES = 2**16  # Arithmetic on less than this only works out where to move.


class _Instruction(NamedTuple):
    operation: str
    size: int  # Of its result, in bytes.
    calls: list[str]
    turns: int | None  # Of a loop whose length the compiler knows.


def audit(text: str, one_turn: bool) -> dict[str, int]:
    """Counts one call of a compiled program, or `one_turn` of its open loop.

    `host_syncs` are the open loops and conditionals inside, at each of which the device waits for
    the host. `moved_bytes` are written by kernels that compute nothing, in every branch.
    `traded_bytes` are a card's part of what the cards exchange all to all.
    """
    computations = dict(_computations(text))

    def count(name: str) -> collections.Counter[str]:
        found = collections.Counter(kernels=0, host_syncs=0, moved_bytes=0, traded_bytes=0)
        for operation, size, calls, turns in computations[name]:
            if operation in _OPERATIONS:
                moves = operation == "copy" or (operation == "fusion" and only_moves(calls[0]))
                found.update(kernels=1, moved_bytes=size * moves)
            elif operation == "all-to-all-done":
                found.update(traded_bytes=size)
            elif operation == "conditional":
                found.update(host_syncs=1, moved_bytes=sum(count(c)["moved_bytes"] for c in calls))
            elif operation in ("while", "call"):
                found.update({key: n * (turns or 1) for key, n in count(calls[0]).items()})
                found.update(host_syncs=int(operation == "while" and turns is None))
        return found

    def only_moves(name: str) -> bool:
        return all(i.operation in _ONLY_MOVE or i.size < _INDEX_BYTES for i in computations[name])

    loops = [i.calls[0] for i in computations["ENTRY"] if i.operation == "while" and not i.turns]
    return dict(
        max(map(count, loops if one_turn else ["ENTRY"]), key=lambda found: found["kernels"])
    )


def _computations(text: str) -> Iterator[tuple[str, list[_Instruction]]]:
    name, lines = "", list[_Instruction]()
    for line in text.splitlines():
        if opening := re.match(r"%?([\w.-]+) .*\{$", line):
            name, lines = opening[1], []
        elif line == "}":
            yield name, lines
        elif found := re.match(r"\s+.*? = (.*?) ([a-z][\w-]*)\(", line):
            arrays = re.findall(r"[a-z]+?(\d*)\[([\d,]*)\]", found[1])
            size = sum(
                int(bits or 8) // 8 * math.prod(map(int, re.findall(r"\d+", sides)))
                for bits, sides in arrays
            )
            called = re.findall(r"(?:body|calls|to_apply|_computations?)=(\{.*?\}|\S+)", line)
            turns = re.search(r'"known_trip_count":\{"n":"(\d+)"', line)
            calls = re.findall(r"[\w.-]+", " ".join(called))
            lines.append(_Instruction(found[2], size, calls, int(turns[1]) if turns else None))
