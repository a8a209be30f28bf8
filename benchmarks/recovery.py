"""How often each extractor gave back what `render` planted.

    python benchmarks/recovery.py EVIDENCE

EVIDENCE is the folder of records that `prepare` wrote from `render`'s manifest.
"""

import collections
import io
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image, ImageColor

from data_prep.datasets.search import COLOURS, Story
from data_prep.render import SCENE_SECONDS, story_of
from sieve_jax.agent.rule_teacher import names_part
from sieve_jax.cli.command import Command
from sieve_jax.errors import UserError
from sieve_jax.evidence.novelty import units
from sieve_jax.evidence.records import CHANNELS, Cell, Evidence

command = Command(__doc__, arguments=1)


def _checks(story: Story, evidence: Evidence) -> Iterator[tuple[str, bool]]:
    """A clue counts only in the slot that holds the middle of its scene."""

    def cell(scene: int, channel: str) -> Cell:
        slot = next(s for s in evidence.slots if (scene + 0.5) * SCENE_SECONDS < s.end)
        return slot.cells[CHANNELS.index(channel)]

    cuts = [round(slot.start, 1) for slot in evidence.slots]
    yield (
        "Shots: every cut, and no other",
        cuts == [*range(0, SCENE_SECONDS * len(story.scenes), SCENE_SECONDS)],
    )
    yield "ASR: the lead's number", names_part(cell(story.lead.slot, "ASR"), story.clue.slot)
    if (channel := CHANNELS[story.clue.channel]) != "KEY":
        said = set(units(cell(story.clue.slot, channel).text)) & set(COLOURS)
        yield f"{channel}: the colour's name", said == {story.colour}
        return
    for channel in ("CTX", "KEY"):
        frames = cell(story.clue.slot, channel).frames
        yield f"{channel}: the flag", any(_flies(frame.jpeg, story.colour) for frame in frames)


def _flies(jpeg: bytes, colour: str) -> bool:
    pixels = np.array(Image.open(io.BytesIO(jpeg)), int)
    return (abs(pixels - ImageColor.getrgb(COLOURS[colour])).max(-1) < 32).mean() > 0.25


def main() -> None:
    from sieve_jax.evidence.store import EvidenceStore

    if not command.arguments:
        raise UserError("Give the folder of records.")
    store, found = EvidenceStore(Path(command.arguments[0])), collections.defaultdict(list)
    for name in (name for split in store.splits for name in store.ids(split)):
        if first_claim := re.fullmatch(r"search-(\d+)-(\d+)-0", name):
            story = story_of(*map(int, first_claim.groups()))
            for check, passed in _checks(story, store.find(name).evidence):
                found[check].append(bool(passed))
    if not found:
        raise UserError(f"{store.directory} has no record of a rendered video.")
    counts = {check: [sum(passed), len(passed)] for check, passed in sorted(found.items())}
    command.emit(counts, "\n".join(f"{check}: {a} of {b}" for check, (a, b) in counts.items()))


if __name__ == "__main__":
    command.run(main)
