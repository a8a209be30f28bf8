"""`report`: joins evaluated runs into tables, figures and one page. It loads no model."""

import base64
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import jinja2
from absl import logging

from sieve_jax import files
from sieve_jax.errors import UserError
from sieve_jax.evaluation.stored import Evaluated
from sieve_jax.reporting import figures, report_tables
from sieve_jax.reporting.comparison import Entry, Experiment, experiments, principal
from sieve_jax.reporting.formats import write_text
from sieve_jax.reporting.tables import caveats
from sieve_jax.runs import step_record
from sieve_jax.runs.logs import step_metrics

__all__ = ["find_runs", "report"]

VARIANT_FILE, VARIANT_FORMAT = "variant.json", 1
_MOST_CURVES = 10  # Then colours repeat.
_TABLES = """main transfer rewards components grid variants intervals paired shortcut calibration
risk_coverage"""


def find_runs(folders: Sequence[Path], split: str) -> list[Path]:
    """The runs themselves, and the variants that `ablate` has finished in them."""
    found = []
    for folder in folders:
        if not folder.is_dir():
            raise UserError(f"{folder} is not a run's folder.")
        marks = sorted(folder.glob(f"ablate/seed-*/*/{VARIANT_FILE}"))
        swept = [mark.parent for mark in marks if Evaluated.exists(mark.parent, split)]
        found += [folder, *swept] if Evaluated.exists(folder, split) or not swept else swept
    return list(dict.fromkeys(found))


def report(
    runs: Sequence[Path], out: Path, split: str = "test", shown: Collection[str] = ()
) -> tuple[dict[str, Any], str]:
    """Writes everything to `out`. Gives the tables as JSON, and as text for a terminal.

    The text has the tables named in `shown`; by default, those over seeds and `variants`.
    """
    entries = [_entry(workdir, split) for workdir in runs]
    found = experiments(entries)
    results, details = report_tables.seed_tables(found), report_tables.uncertainty_tables(found)
    tables, warnings = [*results, *details], _warnings(found)
    for name in _TABLES.split():  # Those of an earlier report would be taken for this one's.
        for suffix in ("md", "csv", "tex"):
            (out / f"{name}.{suffix}").unlink(missing_ok=True)
    for table in tables:
        table.write(out)
    drawn = {
        "correction": figures.correction_figure(principal(found)),
        "budget": figures.budget_figure(principal(found)),
        "channels": figures.channels_figure(principal(found)),
        "reliability": figures.reliability_figure(principal(found)),
        "training": figures.training_figure(_curves(found)),
    }
    images = {
        name: base64.b64encode(png).decode()
        for name, png in figures.save_figures(drawn, out).items()
    }

    loader = jinja2.PackageLoader("sieve_jax.reporting", "")
    pages = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True)
    title = f"{', '.join(dict.fromkeys(each.dataset_name for each in found))}, {split} split"
    parts = {"results": results, "details": details, "images": images, "warnings": warnings}
    page = pages.get_template("report.html.jinja").render(title=title, entries=entries, **parts)
    write_text(out / "report.html", page)

    usual = [*results, *(table for table in details if table.name == "variants")]
    texts = [t.text() for t in tables if t.name in shown] if shown else [t.text() for t in usual]
    where = f"Tables, figures and report.html are in {out}."
    value = {
        "folder": str(out),
        "tables": {t.name: t.records() for t in tables},
        "warnings": warnings,
    }
    return value, "\n\n".join([*texts, *warnings, where])


def _entry(workdir: Path, split: str) -> Entry:
    evaluated, path = Evaluated.read(workdir, split), workdir / VARIANT_FILE
    if not path.exists():
        return Entry.recognised(workdir, evaluated)
    mark = files.read_json(path)
    files.check_format(mark.get("format"), VARIANT_FORMAT, path)
    return Entry(workdir, evaluated, mark["name"], mark["fields"])


def _warnings(found: Sequence[Experiment]) -> list[str]:
    several = len(found) > 1 or len(found[0].runs) > 1
    return [
        f"{each.dataset_name}, {each.label}, seed {seed}. {caveat}" if several else caveat
        for each in principal(found)
        for seed, run in each.runs.items()
        for caveat in caveats(run.metrics)
    ]


def _metrics(folder: Path) -> list[dict[str, Any]]:
    if damage := step_record.log_damage(step_record.finished(folder), "metrics.jsonl"):
        logging.warning("%s Its curves are left out.", damage)
    return [] if damage else step_metrics(folder, step_record.finished(folder))


def _curves(found: Sequence[Experiment]) -> dict[str, list[figures.Curves]]:
    return {
        f"{each.dataset_name}, {each.label}": [
            {step: _metrics(Path(folder)) for step, folder in run.stages.items()}
            for run in each.runs.values()
        ]
        for each in (found if len(found) <= _MOST_CURVES else principal(found))
    }
