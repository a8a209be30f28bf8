"""Has `data_prep` make a run's records."""

import subprocess
import sys
import tempfile
from pathlib import Path

from absl import logging
from ml_collections import ConfigDict

from sieve_jax import files
from sieve_jax.errors import AlreadyReported, UserError

__all__ = ["prepare"]


def prepare(config: ConfigDict, *flags: str) -> None:
    """Runs `prepare` as a child, so that torch and JAX never share a device."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "config.json")
        files.write_json(path, config.to_dict())
        command = [sys.executable, "-P", "-m", "data_prep", f"--config={path}", *flags]
        status = subprocess.run(command, stdout=2, check=False).returncode
    if status == 1:
        logging.warning("Some videos failed. The run goes on without their examples.")
    elif status == 2:
        raise AlreadyReported
    elif status:
        raise UserError(f"Preparation ended with status {status}. The same command resumes it.")
