"""The child process of a run's preflight. It opens no video, and downloads no weights.

`python -m data_prep.for_preflight CONFIG.json REQUEST` prints what it finds, as JSON.
"""

import json
import sys
from pathlib import Path
from typing import Any

from data_prep import machine, model_files, summary
from data_prep.datasets.sources import read_dataset
from sieve_jax.configs.load import load_config
from sieve_jax.errors import collected

__all__: list[str] = []


def _examine(config_path: str, request: dict[str, Any]) -> dict[str, Any]:
    config, problems, warnings = load_config(config_path), list[str](), list[str]()
    given = (request[flag] and Path(request[flag]) for flag in ("data_dir", "manifest"))
    rows = []
    with collected(problems):
        rows = read_dataset(config, *given).rows
    if lacking := summary.lacking_video(rows):
        too_many = summary.is_most(len(lacking), len(rows))
        advice = summary.GO_ON_ANYWAY if too_many else "The run goes on without them."
        (problems if too_many else warnings).append(f"{summary.describe_lacking(lacking)} {advice}")
    training = [row for row in rows if row.split == "train"]
    if rows and not training:
        problems.append("The data has no `train` split to learn from.")
    if unlabelled := [row.id for row in training if row.label is None]:
        problems.append(f"The training example {unlabelled[0]!r} has no label.")

    videos = {row.video for row in rows if not row.video.slots}
    if not request["stored"] and (videos or not rows):
        before = len(problems)
        with collected(problems):
            model_files.check_libraries(config.prep)
        warnings += machine.slow_without(request["has_gpu"] and len(problems) == before)
        with collected(problems):
            model_files.shot_weights(config.prep)
        with collected(problems):
            for source in model_files.model_sources(config.prep):
                with collected(problems):
                    model_files.fetch(source, only_check=True)
    usable = len(training) - sum(row.split == "train" for row in lacking)
    return {"problems": problems, "warnings": warnings, "videos": len(videos), "train": usable}


if __name__ == "__main__":
    print(json.dumps(_examine(sys.argv[1], json.loads(sys.argv[2]))))
