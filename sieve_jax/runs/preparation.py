"""Has `data_prep` make a run's records."""

import contextlib
import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from absl import logging
from ml_collections import ConfigDict

from sieve_jax.configs.load import hand_over
from sieve_jax.errors import SOME_FAILED, AlreadyReported, UserError

__all__ = ["examine_data", "prepare"]


def prepare(config: ConfigDict, *flags: str) -> None:
    """Runs `prepare` as a child, so that torch and JAX never share a device."""
    with _config_file(config) as path:
        command = [sys.executable, "-P", "-m", "data_prep", f"--config={path}", *flags]
        status = subprocess.run(command, stdout=2, check=False).returncode
    if status == SOME_FAILED:
        logging.warning("Some videos failed. The run goes on without their examples.")
    elif status == 2:
        raise AlreadyReported
    elif status:
        raise UserError(f"Preparation crashed, with status {status}. The same command resumes it.")


def examine_data(config: ConfigDict, request: dict[str, Any]) -> dict[str, Any]:
    """What `data_prep.for_preflight` finds."""
    with _config_file(config) as path:
        asked = str(path), json.dumps(request, default=str)
        command = [sys.executable, "-P", "-m", "data_prep.for_preflight", *asked]
        done = subprocess.run(command, stdout=subprocess.PIPE, check=False)
    if done.returncode:
        raise UserError(f"Checking the data crashed, with status {done.returncode}; see above.")
    return json.loads(done.stdout.splitlines()[-1])


@contextlib.contextmanager
def _config_file(config: ConfigDict) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        yield hand_over(config, Path(folder))
