"""What stages 1 and 3 keep, and their account of the rest."""

import collections
from typing import Any

from sieve_jax.evidence.records import Label
from sieve_jax.stages.trajectories import TrainingSet, Trajectory

__all__ = ["Selection", "describe"]

_FORMAT = 1


class Selection:
    """Each trajectory is kept, dropped for a fault of its own, or lost to a failed call."""

    def __init__(self, training: TrainingSet) -> None:
        self.kept: list[Trajectory] = []
        self.dropped, self.failed = collections.Counter[str](), collections.Counter[str]()
        self._training = training
        self._seen: set[tuple[Any, ...]] = set()

    def is_new(self, trajectory: Trajectory) -> bool:
        """Whether it is its example's first with these reads in this order. If not, it is dropped."""
        key = trajectory.id, *((read["slot"], read["channel"]) for read in trajectory.reads)
        if key in self._seen:
            self.dropped["duplicate"] += 1
            return False
        self._seen.add(key)
        return True

    def report(self) -> dict[str, Any]:
        labels = collections.Counter(self._training.label(t.id) for t in self.kept)
        return {
            "format": _FORMAT,
            "played": len(self.kept) + self.dropped.total() + self.failed.total(),
            "kept": len(self.kept),
            "kept_by_label": {label.value: labels[label] for label in Label},
            "examples_kept": len({trajectory.id for trajectory in self.kept}),
            "dropped": dict(self.dropped),
            "failed": dict(self.failed),
        }


def describe(name: str, report: dict[str, Any]) -> str:
    """A report, in a few lines."""

    def listed(counts: dict[str, int]) -> str:
        return ", ".join(f"{count:,} {why}" for why, count in counts.items()) or "none"

    played, dropped = report["played"], report["dropped"]
    lines = [f"{name}: kept {report['kept']:,} of {played:,}; dropped: {listed(dropped)}."]
    if report["failed"]:
        lines.append(f"Neither kept nor dropped, as a call failed: {listed(report['failed'])}.")
    unplayable = sum(dropped.get(why, 0) for why in ("malformed", "illegal", "repeat"))
    if name == "teacher" and 2 * unplayable > played:
        lines.append(
            "Most broke the reply format or the rules, and were discarded. Expect that of a small "
            "model; a stronger one, or a local one with constrained decoding, keeps more."
        )
    if usage := report.get("usage"):
        lines.append(
            f"{usage['model']}: {usage['calls']:,} calls ({usage['new_calls']:,} new), "
            f"{usage['input_tokens']:,} input and {usage['output_tokens']:,} output tokens."
        )
        if usage["left_out"]:
            lines.append(f"It rejects, and ran without: {', '.join(usage['left_out'])}.")
    if whole := report.get("whole_split"):
        lines.append(
            f"At this rate, the whole split takes {whole['calls']:,} calls, "
            f"{whole['input_tokens']:,} input and {whole['output_tokens']:,} output tokens."
        )
    return "\n".join(lines)
