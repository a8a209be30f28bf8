"""The user turns that the agent and the verifier are shown."""

import json
from collections.abc import Sequence

from sieve_jax.agent.protocol import Rules, plain
from sieve_jax.evidence.matching import hint_levels
from sieve_jax.evidence.records import Address, Cell, Evidence
from sieve_jax.models.chat import Message
from sieve_jax.models.images import Picture

__all__ = ["named_cells", "possible_pictures", "verifier_turn"]


def first_turn(claim: str, evidence: Evidence, legal: Sequence[Address], rules: Rules) -> Message:
    parts: list[str | Picture] = [f"{_description(claim)}<overview>"]
    for number, slot in enumerate(evidence.slots, 1):
        flags = " ".join(
            channel + ("+" if cell.available else "-")
            for channel, cell in zip(evidence.channels, slot.cells, strict=True)
        )
        if rules.thumbnail_pixels:
            thumbnail = Picture(slot.thumbnail.jpeg, rules.thumbnail_pixels)
            parts += [f"\nslot_{number}: ", thumbnail, f" [{flags}]"]
        else:
            parts += [f"\nslot_{number}: [{flags}]"]
    parts += [_hints(claim, evidence)] if rules.hints else []
    best = _best_unread(claim, evidence, legal) if rules.hints else ""
    return [*parts, f"\n</overview>\n{best}{_budget(evidence, [], legal, rules)}"]


def next_turn(
    claim: str,
    evidence: Evidence,
    package: Sequence[Address],
    notes: Sequence[str],
    legal: Sequence[Address],
    rules: Rules,
) -> Message:
    """The turn after a legal read: the whole state or, in a compact transcript, what changed."""
    history = [_read(step, address, evidence) for step, address in enumerate(package, 1)]
    if rules.transcript == "compact":
        text, history, slots = "", history[-1:], [package[-1].slot]
    else:
        text, slots = _description(claim), list(range(len(evidence.slots)))
        if rules.notes:
            noted = sorted(zip(package, notes, strict=False))
            text += _tag("slot_memory", [f"{_name(a, evidence)}: {plain(n)}" for a, n in noted])
    text += _tag("read_history", history)
    text += _tag("coverage", [_coverage(slot, evidence, package) for slot in slots])
    text += _best_unread(claim, evidence, legal) if rules.hints else ""
    text += _budget(evidence, package, legal, rules)
    return [text, *_pictures(evidence[package[-1]], rules)]


def verifier_turn(
    claim: str, cells: Sequence[tuple[str, Cell]], rules: Rules, question: str = ""
) -> Message:
    """The claim and the raw package, as `named_cells` gives it, in `question` or the rules' own."""
    before, after = (
        part.replace("{description}", _description(claim).strip())
        for part in (question or rules.texts["question"]).split("{evidence}")
    )
    parts: list[str | Picture] = [f"{before}<evidence>"]
    for name, cell in cells:
        parts += [f"\n{name}: {_quoted(cell) if cell.texts else ''}", *_pictures(cell, rules)]
    return [*parts, f"\n</evidence>{after}"]


def named_cells(evidence: Evidence, package: Sequence[Address]) -> list[tuple[str, Cell]]:
    return [(_name(address, evidence), evidence[address]) for address in package]


def possible_pictures(evidence: Evidence, rules: Rules) -> list[Picture]:
    """All that some episode on this video could be shown."""
    slots = evidence.slots if rules.thumbnail_pixels else ()
    thumbnails = [Picture(slot.thumbnail.jpeg, rules.thumbnail_pixels) for slot in slots]
    return thumbnails + [p for at in evidence.addresses() for p in _pictures(evidence[at], rules)]


def _description(claim: str) -> str:
    return f"<description>{plain(claim)}</description>\n"


def _hints(claim: str, evidence: Evidence) -> str:
    levels = hint_levels(evidence, claim).items()
    lines = (f"\n{level}: {_names(cells, evidence)}" for level, cells in levels)
    return "\nText cells that share words with the description, by how well:" + "".join(lines)


def _best_unread(claim: str, evidence: Evidence, legal: Sequence[Address]) -> str:
    unread = (
        [at for at in cells if at in legal] for cells in hint_levels(evidence, claim).values()
    )
    return f"Best unread match: {_names(next(filter(None, unread), []), evidence)}\n"


def _names(cells: Sequence[Address], evidence: Evidence) -> str:
    return ", ".join(_name(address, evidence) for address in cells) or "none"


def _tag(name: str, lines: Sequence[str]) -> str:
    return "\n".join([f"<{name}>", *lines, f"</{name}>\n"])


def _name(address: Address, evidence: Evidence) -> str:
    return f"slot_{address.slot + 1} {evidence.channels[address.channel]}"


def _call(address: Address, evidence: Evidence) -> str:
    return f"READ(slot_{address.slot + 1}, {evidence.channels[address.channel]})"


def _quoted(cell: Cell) -> str:
    return json.dumps(plain(cell.text), ensure_ascii=False)


def _pictures(cell: Cell, rules: Rules) -> list[Picture]:
    return [Picture(frame.jpeg, rules.frame_pixels) for frame in cell.frames]


def _read(step: int, address: Address, evidence: Evidence) -> str:
    cell = evidence[address]
    found = [_quoted(cell)] if cell.texts else []
    found += [f"frames attached: {len(cell.frames)}"] if cell.frames else []
    return f"step_{step}: {_call(address, evidence)} -> {', '.join(found)}"


def _coverage(slot: int, evidence: Evidence, package: Sequence[Address]) -> str:
    read = {channel for at, channel in package if at == slot}
    cells = enumerate(zip(evidence.channels, evidence.slots[slot].cells, strict=True))
    marks = [name + ("v" if i in read else "-x"[cell.available]) for i, (name, cell) in cells]
    return f"slot_{slot + 1}: {' '.join(marks)}"


def _budget(
    evidence: Evidence, package: Sequence[Address], legal: Sequence[Address], rules: Rules
) -> str:
    images = sum(len(evidence[address].frames) for address in package)
    unblocked = {*package, *legal}
    blocked = [_call(a, evidence) for a in evidence.addresses() if a not in unblocked]
    return (
        f"<budget_state>reads left: {rules.limits.reads - len(package)}; "
        f"images used: {images} of {rules.limits.images}; "
        f"blocked: {', '.join(blocked) or 'none'}</budget_state>"
    )
