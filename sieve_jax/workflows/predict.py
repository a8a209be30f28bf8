"""`predict`: from a raw video and its claim to a verdict, and the trail of reads behind it."""

import contextlib
import itertools
import json
import subprocess
import sys
import tempfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from sieve_jax import files
from sieve_jax.agent.episode import Episode
from sieve_jax.agent.model_policy import play_model
from sieve_jax.agent.protocol import Rules
from sieve_jax.agent.results import judge_episodes
from sieve_jax.agent.verifier import Case, labelled_transcript
from sieve_jax.configs.load import hand_over, load_config, with_overrides
from sieve_jax.errors import UserError
from sieve_jax.evaluation.trail import Failure, Influence, Prediction, trail_of, weigh
from sieve_jax.evidence.records import Example, Label
from sieve_jax.evidence.store import EvidenceStore
from sieve_jax.parallel.out_of_memory import explained_memory_errors
from sieve_jax.reporting import trail_page
from sieve_jax.runs.borrowing import where
from sieve_jax.runs.loader import grew_from
from sieve_jax.runs.sources import Sources
from sieve_jax.runs.step_record import is_finished
from sieve_jax.runs.trained import Trained

__all__ = ["Predictor"]

_STREAM = 5  # Keeps these episodes' randomness apart from training's and evaluation's.
_Path = str | Path


class Predictor:
    """Judges videos. Its models load at the first verdict, and then stay loaded.

    `run` is a trained run's folder. `config` is a preset, a file or a config; by default the run's,
    or else `smol`. `overrides` maps its dotted fields to values. `agent` and `verifier` replace the
    run's with another run's, or with PEFT adapters. Videos' evidence is cached in `workdir`.
    """

    def __init__(
        self,
        config: str | ConfigDict | None = None,
        run: _Path | None = None,
        *,
        overrides: Mapping[str, Any] | None = None,
        agent: _Path | None = None,
        verifier: _Path | None = None,
        workdir: _Path = "runs/predict",
        constrained: bool = True,
    ) -> None:
        run, agent, verifier = (files.local_path(x) if x else None for x in (run, agent, verifier))
        if run and not (run / "config.json").is_file():
            raise UserError(f"{run} is not the folder of a run: it has no config.json.")
        if not isinstance(config, ConfigDict):
            config = load_config(str(config or (run / "config.json" if run else "smol")))
        self.config = with_overrides(config, overrides or {})
        self._rules, self._constrained = Rules.from_config(self.config), constrained
        self._cache = files.local_path(workdir).absolute() / "video_cache"
        self._models = Trained(self.config, _model_folders(run, agent, verifier))
        self._models.check()
        self.warnings = self._models.warnings()

    def predict(self, video: _Path, claim: str) -> Prediction:
        """Raises `UserError` if the video cannot be used."""
        if len(claim) > (most := self.config.prep.limits.text_chars):
            raise UserError(f"The claim is over config.prep.limits.text_chars ({most:,}).")
        (found,) = self._predict({"video": str(_path(video)), "claim": claim})
        if isinstance(found, Failure):
            raise UserError(found.error)
        return found

    def predict_manifest(self, manifest: _Path) -> Iterator[Prediction | Failure]:
        """One result a row, in order. All videos are prepared before the first is judged."""
        return self._predict({"manifest": str(_path(manifest))})

    def influence(self, found: Prediction) -> Influence:
        """It takes two more passes of the verifier for each read."""
        with explained_memory_errors("predict"):
            return weigh(found.example, found.trail, self._models.verifier, self._rules)

    def write_page(self, found: Prediction, path: _Path) -> None:
        influence = self.influence(found)
        # Batched with other rows, the whole trail can round differently than it did for the verdict.
        influence = influence._replace(after=(*influence.after[:-1], found.p_fake))
        trail_page.write_page(_path(path), found, influence)

    def _predict(self, request: dict[str, str]) -> Iterator[Prediction | Failure]:
        with _prepared(self.config, request | {"cache": str(self._cache)}) as rows:
            while batch := list(itertools.islice(rows, self.config.runtime.wave)):
                with explained_memory_errors("predict"):
                    checked = [self._checked(*row) for row in batch]
                    judged = self._judge([row for row in checked if not isinstance(row, Failure)])
                yield from (row if isinstance(row, Failure) else judged.pop(0) for row in checked)

    def _checked(self, row: dict[str, Any], example: Example | None) -> Any:
        """The video's name and its example, or else why the row can have no verdict."""
        if example is None:
            return Failure(**row | {"error": f"{row['video']} {row['error']}."})
        verifier = self._models.verifier
        try:
            labelled_transcript(verifier, Case.of(example, []), Label.FAKE, self._rules)
        except UserError as too_long:
            return Failure(**row | {"error": str(too_long)})
        return row["video"], example

    def _judge(self, rows: Sequence[tuple[str, Example]]) -> list[Prediction]:
        if not rows:
            return []
        seed, sampling = self.config.seed, (self.config.eval.temperature, self.config.eval.top_p)
        # Keyed by the claim and not by its place, a row gets the trail that it would get alone.
        episodes = [
            Episode(example, (seed, _STREAM, zlib.crc32(example.claim.encode())), *sampling)
            for _, example in rows
        ]
        play_model([[e] for e in episodes], self._models.agent, self._rules, self._constrained)
        found = []
        results = judge_episodes(episodes, self._models.verifier, self._rules)
        for (video, example), episode, result in zip(rows, episodes, results, strict=True):
            likelier = Label.FAKE if result.p_fake >= 0.5 else Label.REAL
            verdict = result.verdict or (likelier if self._constrained else None)
            trail = trail_of(example, episode.package, episode.notes)
            outcome = verdict and str(verdict), result.p_fake, result.stop_reason
            found.append(Prediction(*outcome, trail, example, video, self.warnings))
        return found


def _model_folders(run: Path | None, agent: Path | None, verifier: Path | None) -> dict[str, Path]:
    """The last finished stage of each model."""
    with tempfile.TemporaryDirectory() as no_run:
        borrowed = Sources(agent=agent, verifier=verifier).borrowed(run or Path(no_run))
    if not run:
        return borrowed
    folders = {step: where(run, step, borrowed) for step in ("sft_agent", "sft_verifier")}
    for step, folder in folders.items():
        if not is_finished(folder):
            role = step.removeprefix("sft_")
            raise UserError(f"{run} has no trained {role}. `grpo` trains what a run lacks.")
    # With --agent, GRPO counts only if it is this run's own agent, in a new place.
    grpo = borrowed.get("grpo", run / "grpo") if agent else where(run, "grpo", borrowed)
    counts = grew_from(folders["sft_agent"], grpo) if agent else is_finished(grpo)
    return folders | ({"grpo": grpo} if counts else {})


@contextlib.contextmanager
def _prepared(
    config: ConfigDict, request: dict[str, str]
) -> Iterator[Iterator[tuple[dict[str, Any], Example | None]]]:
    """Each row with its example. A child prepares them, so torch and JAX never share a process."""
    with tempfile.TemporaryDirectory(prefix="sieve-") as name:
        folder = Path(name)
        hand_over(config, folder)
        (folder / "request.json").write_text(json.dumps(request))
        # Without -P, a data_prep.py of the user's in the working folder would be run instead.
        command = [sys.executable, "-P", "-m", "data_prep.for_predict", name]
        if status := subprocess.run(command, stdout=2, check=False).returncode:
            raise UserError(f"Preparation ended with status {status}. The same command resumes it.")
        answer = files.read_json(folder / "answer.json")
        if "mistake" in answer:
            raise UserError(answer["mistake"])
        examples = iter(EvidenceStore(folder).split("test"))
        yield ((row, None if row["error"] else next(examples)) for row in answer["rows"])


def _path(path: _Path) -> Path:
    return Path(path).expanduser()
