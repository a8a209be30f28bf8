"""Turns videos into evidence records.

    sieve prepare --config=fakesv --data_dir=DIR --workers=4
    sieve prepare --config=smol --manifest=clips.csv --out=evidence

Exits 1 if some videos failed; the rest are written. A crash exits 70.
A rerun does only what is new.
In a Slurm array each task takes its share, unless --shard says otherwise.
"""

import collections
import functools
import os
import sys
import traceback
from pathlib import Path
from typing import TYPE_CHECKING

from data_prep.errors import kind_of
from data_prep.shards import slurm_shard
from sieve_jax.cli.command import Command, parse_shard
from sieve_jax.configs.prep import GENERATED
from sieve_jax.errors import SOME_FAILED, UserError

if TYPE_CHECKING:
    from ml_collections import ConfigDict

__all__ = ["main"]


def main(follow_slurm: bool = True, for_a_run: bool = False) -> None:
    """`for_a_run` reports failed videos by a status of their own, and refuses too many."""
    command = Command(__doc__, ["config", "workdir", "data_dir", "manifest"])
    command.flag("out", None, "Where the records go. Default: <workdir>/evidence.")
    command.flag("check", False, "Count the rows and missing videos, opening none.")
    command.flag("fetch", False, "Only download the models that preparation needs.")
    text = "Processes, each with its own models. Default: as many as the machine has room for."
    command.flag("workers", None, text, "integer", lower_bound=1)
    command.flag("shard", None, "i/n: this machine's share, with i from 0.")
    try:
        command.run(functools.partial(_run, command, follow_slurm, for_a_run))
    except Exception:  # Python's own status for this is 1.
        traceback.print_exc()
        sys.exit(70)


def _run(command: Command, follow_slurm: bool, for_a_run: bool) -> int:
    from data_prep import pipeline, summary
    from data_prep.datasets.sources import read_dataset

    config = command.config()
    shard = None if command.flags.shard is None else parse_shard(command.flags.shard)
    if command.flags.fetch:
        return _fetch(command, config)
    out = command.path("out") or command.workdir(config) / "evidence"
    data_dir, manifest = command.path("data_dir"), command.path("manifest")
    if config.data.dataset in GENERATED and not data_dir and not manifest:
        return _generate(command, config, out)
    dataset = read_dataset(config, data_dir, manifest)
    if command.flags.check:
        videos, lacking = {row.video for row in dataset.rows}, summary.lacking_video(dataset.rows)
        missing = len({row.video for row in lacking})
        splits = summary.label_counts((row.split, row.label) for row in dataset.rows)
        counts = {"splits": splits, "missing_videos": missing}
        table = summary.counts_table(counts, dataset.paper_counts)
        lines = [table, f"Videos: {len(videos):,}, of which {missing:,} are missing."]
        lines += [summary.describe_lacking(lacking)] if lacking else []
        command.emit(counts, "\n".join(lines))
        return 0
    if shard is None and follow_slurm:
        shard = slurm_shard(os.environ)
    result = pipeline.prepare(dataset, config.prep, out, command.flags.workers, shard)
    command.emit(result, summary.describe(result, dataset.paper_counts, out))
    if for_a_run and result["failures"]:
        (_, alike), *_ = collections.Counter(
            kind_of(f["error"]) for f in result["failures"]
        ).most_common()
        if summary.is_most(alike, len({row.video for row in dataset.rows})):
            raise UserError(
                f"{alike:,} videos, which is most, failed alike. {summary.GO_ON_ANYWAY}"
            )
        return SOME_FAILED
    return 1 if result["failures"] else 0


def _fetch(command: Command, config: "ConfigDict") -> int:
    from data_prep.model_files import fetch, model_sources, shot_weights

    folders = {str(source.location): str(fetch(source)) for source in model_sources(config.prep)}
    if weights := shot_weights(config.prep):
        folders["TransNetV2"] = str(weights)
    command.emit(folders, "\n".join(f"{name}: {folder}" for name, folder in folders.items()))
    return 0


def _generate(command: Command, config: "ConfigDict", out: Path) -> int:
    from data_prep import pipeline, summary
    from data_prep.datasets import search, synthetic
    from sieve_jax.evidence.store import EvidenceStore, write_store

    settings, name = config.data.synthetic, config.data.dataset
    generate, version = {
        "synthetic": (synthetic.generate, synthetic.VERSION),
        "search": (search.generate, search.VERSION),
    }[name]
    if command.flags.check:
        counts = summary.label_counts((e.split, e.label) for e in generate(settings))
    else:
        made_by = {"task": name, "generator": version}
        wanted = {"generated": True, "settings": settings.to_dict(), **made_by}
        unsaid = {"task": "synthetic", "generator": 1}  # Of records that do not name theirs.
        if not pipeline.sound_source(out, lambda s: wanted.items() <= (unsaid | s).items()):
            write_store(out, generate(settings), source=wanted)
        store = EvidenceStore(out)
        counts = summary.label_counts((s, x) for s in store.splits for x in store.labels(s))
    result = {"splits": counts, "missing_videos": 0}
    command.emit(result, f"Generated examples:\n{summary.counts_table(result, {})}")
    return 0
