"""`eval`: evaluates a run's conditions on one split, and writes `eval/<split>/`."""

import contextlib
import functools
import hashlib
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from absl import logging

from sieve_jax.agent import results
from sieve_jax.agent.results import Result
from sieve_jax.configs.load import flatten, load_config
from sieve_jax.configs.portable import is_bundle
from sieve_jax.errors import UserError, unknown
from sieve_jax.evaluation import analyses, calibration, metrics, uncertainty
from sieve_jax.evaluation.shortcut import Shape, shortcut_check
from sieve_jax.evaluation.stored import Evaluated, is_agent, is_policy
from sieve_jax.evidence.records import Label
from sieve_jax.evidence.store import EvidenceStore
from sieve_jax.parallel import hosts
from sieve_jax.parallel.out_of_memory import explained_memory_errors
from sieve_jax.runs import step_record
from sieve_jax.runs.borrowing import locate, remembered
from sieve_jax.runs.bundle import bundle_warnings
from sieve_jax.runs.calibrated import read_calibration, write_calibration
from sieve_jax.runs.conditions import CONDITIONS, condition
from sieve_jax.runs.graph import EPISODES, EXHAUSTIVE
from sieve_jax.runs.predictions import Predictions, checked_labels
from sieve_jax.runs.run import Run
from sieve_jax.runs.sources import Sources
from sieve_jax.runs.trained import extractors_of
from sieve_jax.stages.trajectories import read_trajectories
from sieve_jax.workflows.train import check_ready

__all__ = ["evaluate", "evaluate_and_report"]

DEFAULT_CONDITIONS = ("majority", "claim_only", "random", "sft", "grpo")
PAPER_CONDITIONS = ("majority", "claim_only", "random", "exhaustive", "base_agent", "sft", "grpo")
# Those that run models. Channel shares come with the metrics.
ANALYSES = ("correction", "budget", "calibration")


def evaluate(
    run: Run,
    split: str = "test",
    names: Sequence[str] = DEFAULT_CONDITIONS,
    models_from: Path | None = None,
    analyse: Sequence[str] = (),
    allow_one_class: bool = True,
) -> dict[str, dict[str, Any]]:
    """Each named condition's metrics. `models_from` is another run's folder.

    What earlier calls found stays in the folder for as long as its models and settings stand.
    """
    predictions = Predictions(run, split, models_from)
    reward = results.reward_of(run.config).without_extra_work()
    _check(predictions, names, analyse, allow_one_class)
    with explained_memory_errors("eval"):
        if "exhaustive" in names and predictions.folder(EXHAUSTIVE).parent == run.workdir:
            train_exhaustive_verifier(run, models_from)
        for name in names:
            if condition(name).endpoint(run.config):
                predictions.forget(name)  # Answers are stored, so this retries only the failed.
            predictions.of(name)
        studied = _analyse(predictions, analyse)
    found = {name: predictions.of(name) for name in predictions.kept(names)}
    rewards = {name: results.score(played, reward).reward for name, played in found.items()}

    channels, in_training = run.evidence.split(split)[0].evidence.channels, _leak(predictions)
    table = {}
    for name, played in found.items():
        table[name] = metrics.summarise(played, reward) | {
            "missing": run.evidence.missing(split),
            "intervals": uncertainty.intervals(played, rewards[name]),
            "channel_shares": analyses.channel_shares(played, channels),
            "versus": {o: uncertainty.paired_test(played, found[o]) for o in found if o != name},
        }
        if is_agent(name):
            checks = {"packages": shortcut_check(_shapes(played)), "verifier_training": in_training}
            table[name]["shortcut"] = checks
    if {"sft", "grpo"} <= set(found) and len(found["sft"]) > 1:
        gain = uncertainty.paired_gain(rewards["grpo"], rewards["sft"])
        table["grpo"]["reward_gain_over_sft"] = gain

    evidence = run.evidence
    dataset = "generated" if evidence.generated else evidence.source.get("dataset", "records")
    stored = Evaluated(
        dataset, split, _settings(predictions, found), table, studied, _stages(predictions)
    )
    hosts.on_lead(lambda: stored.write(predictions.directory))
    return {name: table[name] for name in names}


def evaluate_and_report(
    run: Run,
    split: str,
    names: Sequence[str] | None,
    models_from: Path | None,
    analyse: Sequence[str] | None,
    allow_one_class: bool,
) -> tuple[dict[str, dict[str, Any]], str]:
    """What `eval` does: by default, all of the paper's experiments. Gives metrics, and text."""
    if models_from:
        _borrow_evidence(run, models_from)
        for warning in bundle_warnings(models_from):
            logging.warning(warning)
    if analyse is None:
        analyse = () if names else ANALYSES
    if not names:
        # Another run's training split is not trained on unasked.
        trained = step_record.is_done(Predictions(run, split, models_from).folder(EXHAUSTIVE))
        names = [n for n in PAPER_CONDITIONS if n != "exhaustive" or trained or not models_from]
        names = [n for n in names if n != "base_agent" or not is_bundle(models_from)]
        if is_bundle(models_from) and Predictions(run, split, models_from).agent == "sft":
            names.remove("grpo")
    names, analyse = ([n if is_policy(n) else n.lower() for n in ns] for ns in (names, analyse))
    found = evaluate(run, split, names, models_from, analyse, allow_one_class)
    if not hosts.is_lead():
        return found, ""
    from sieve_jax.workflows.report import report  # Slow to import, and training does without it.

    out, shown = (
        run.workdir / "eval" / split / "report",
        "main transfer intervals shortcut calibration",
    )
    return found, report([run.workdir], out, split, shown.split())[1]


def train_exhaustive_verifier(run: Run, models_from: Path | None = None) -> None:
    """Trains it once, under stage 3's settings: the run's, or those of the run `models_from`."""
    if is_bundle(models_from):
        raise UserError("`exhaustive` trains on a run's own data, which a bundle does not hold.")
    if models_from:
        config = load_config(str(models_from / "config.json"))
        config.runtime = run.config.runtime
        run = Run(
            config, run.workdir, Sources(evidence=locate(models_from, "evidence")), run.models
        )
    if not (done := step_record.is_done(run.folder(EXHAUSTIVE))):
        check_ready(run, [EXHAUSTIVE])
    with contextlib.nullcontext() if done else run.locked():
        run.make(EXHAUSTIVE)


def _borrow_evidence(run: Run, models_from: Path) -> None:
    """A run with no data of its own is tested on the other's, if its config names the same."""
    if not (models_from / "config.json").exists():
        raise UserError(f"--run: {models_from} is not a run's folder. It has no config.json.")
    theirs, given = load_config(str(models_from / "config.json")), run.sources
    has_data = given.data_dir or given.manifest or EvidenceStore.exists(run.folder("evidence"))
    same = step_record.select(theirs, "data") == step_record.select(run.config, "data")
    if same and not has_data and not is_bundle(models_from):
        run.borrowed["evidence"] = locate(models_from, "evidence")


def _check(
    predictions: Predictions, names: Sequence[str], analyse: Sequence[str], allow_one_class: bool
) -> None:
    run, split = predictions.run, predictions.split
    for name in analyse:
        if name not in ANALYSES:
            raise unknown("analysis", name, ANALYSES)
    for name in (*names, *([predictions.agent] if analyse else [])):
        predictions.check(name)
    labels, source = set(checked_labels(run, split)), run.evidence.source
    of_videos = "inputs" in source and not run.evidence.generated
    if of_videos and step_record.is_done(verifier := predictions.folder("sft_verifier")):
        then, now = extractors_of(step_record.settings_of(verifier)), source.get("extractors", 1)
        if then not in (None, now):
            logging.warning(
                "The models were trained on extractors of version %d, and these records are of %d.",
                then,
                now,
            )
    if len(labels) == 1:
        problem = (
            f"The `{split}` split has only one class: every example is {labels.pop()}. Its macro "
            "metrics and majority baseline mean nothing."
        )
        if not allow_one_class:
            raise UserError(f"{problem} Give --allow_one_class to score it anyway.")
        logging.warning(problem)


def _analyse(predictions: Predictions, asked: Sequence[str]) -> dict[str, Any]:
    """The analyses that are asked for, and those whose predictions are kept already."""
    run, agent = predictions.run, predictions.agent
    found: dict[str, Any] = {"agent": agent}
    if "correction" in asked or predictions.is_kept(agent, "_correction"):
        right = predictions.right_after_each_read(agent)
        found["correction"] = analyses.stable_correction(right, run.config.env.reads)
    budgets = run.config.eval.budgets
    lower = [cap for cap in budgets if cap < run.config.env.reads]
    kept = lower and all(predictions.is_kept(agent, f"_budget_{cap}") for cap in lower)
    if "budget" in asked or kept:
        play = functools.partial(predictions.of, agent)
        found["budget"] = analyses.budget_curve(play, run.rules, budgets)
    home = predictions.models_from or run.workdir
    fitted = _calibrate(run) if "calibration" in asked and home == run.workdir else None
    played = predictions.split == "test" and ("calibration" in asked or predictions.is_kept(agent))
    if played and (fitted := fitted or read_calibration(home, predictions.detector)):
        found["calibration"] = calibration.assess(predictions.of(agent), fitted)
    return found


def _calibrate(run: Run) -> calibration.Calibration | None:
    """It is stored unless this evaluation overrides the run's settings, records or models."""
    if set(run.evidence.labels("val")) != set(Label):
        logging.warning("No calibration is fitted: it needs a `val` split with both labels.")
        return None
    held_out, path = Predictions(run, "val"), run.workdir / "config.json"
    fitted, names = calibration.fit(held_out.of(held_out.agent)), f"{EPISODES} data eval"
    own = path.exists() and step_record.select(load_config(str(path)), names)
    if own == step_record.select(run.config, names) and run.borrowed == remembered(run.workdir):
        hosts.on_lead(lambda: write_calibration(run.workdir, fitted, held_out.detector))
    return fitted


def _shapes(played: Sequence[Result]) -> list[Shape]:
    return [Shape(r.id, r.label, [channel for _, channel in r.reads]) for r in played]


def _leak(predictions: Predictions) -> dict[str, Any] | None:
    """The shortcut check on what the verifier was trained on, if that was these records."""
    evidence, path = predictions.run.evidence, _steps(predictions)["judge"] / "trajectories.jsonl"
    if not step_record.is_done(path.parent):
        return None
    if (
        step_record.settings_of(path.parent)["input.evidence.fingerprint"]
        != evidence.fingerprint[:16]
    ):
        return None
    if damage := step_record.log_damage(path.parent, path.name):
        logging.warning(
            "%s The verifier's training packages are not checked for shortcuts.", damage
        )
        return None
    labels = dict(zip(evidence.ids("train"), evidence.labels("train"), strict=True))
    packages = read_trajectories(path)
    return shortcut_check(
        [Shape(t.id, labels[t.id], [read["channel"] for read in t.reads]) for t in packages]
    )


def _steps(predictions: Predictions) -> dict[str, Path]:
    """The folder of each step behind the models, in whichever run made it."""
    verifier, agent, grpo = map(predictions.folder, CONDITIONS["grpo"].steps)
    return {
        "teacher": remembered(agent.parent).get("teacher", agent.parent / "teacher"),
        "judge": verifier.parent / "judge",
        "sft_verifier": verifier,
        "sft_agent": agent,
        "grpo": grpo,
    }


def _stages(predictions: Predictions) -> dict[str, str]:
    """Where the training curves are. Within the run, by a path that survives moving it."""
    workdir = predictions.run.workdir.resolve()
    folders = {step: predictions.folder(step).resolve() for step in CONDITIONS["grpo"].steps}
    return {
        step: str(folder.relative_to(workdir) if folder.is_relative_to(workdir) else folder)
        for step, folder in folders.items()
    }


def _settings(predictions: Predictions, conditions: Collection[str]) -> dict[str, Any]:
    """What the models were trained with and tested on. Reports average runs that agree on it."""
    run, split = predictions.run, predictions.split
    settings = {"seed": run.config.seed}
    if "zero_shot" in conditions:
        asked = f"eval.zero_shot {run.config.eval.zero_shot}.model prompts.verifier"
        settings |= step_record.select(run.config, asked)
    for folder in filter(step_record.is_done, _steps(predictions).values()):
        settings |= {k: v for k, v in step_record.settings_of(folder).items() if "input." not in k}
    prefix = "data.synthetic." if run.evidence.generated else "prep."
    examples = repr([*zip(run.evidence.ids(split), run.evidence.labels(split), strict=True)])
    return {
        **settings,
        **step_record.select(run.config, "env eval.temperature eval.top_p"),
        **flatten(run.evidence.source.get("settings", {}), prefix),
        "examples": hashlib.sha256(examples.encode()).hexdigest()[:8],
    }
