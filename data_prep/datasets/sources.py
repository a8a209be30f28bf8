"""Chooses the reader for what the user gave."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from ml_collections import ConfigDict

from data_prep.datasets import fakesv, fakett, fakevv
from data_prep.datasets.layout import Layout
from data_prep.datasets.manifest import read_manifest
from data_prep.datasets.rows import Row, check_rows
from sieve_jax.errors import UserError

__all__ = ["Dataset", "read_dataset"]

_READERS = {"fakesv": fakesv, "fakett": fakett, "fakevv": fakevv}


class Dataset(NamedTuple):
    name: str
    rows: list[Row]
    paper_counts: Mapping[str, str]


def read_dataset(config: ConfigDict, data_dir: Path | None, manifest: Path | None) -> Dataset:
    """Reads and checks every row. It opens no video."""
    name = config.data.dataset
    if manifest and data_dir:
        raise UserError("Give --data_dir or --manifest, not both.")
    if manifest:
        dataset = Dataset("manifest", read_manifest(manifest, config), {})
    elif name not in _READERS:
        raise UserError(
            f"The {config.name} preset generates its data and reads no --data_dir. Give your own "
            f"videos with --manifest, or set --config.data.dataset to one of {', '.join(_READERS)}."
        )
    elif data_dir is None:
        raise UserError(_READERS[name].NEEDS)
    else:
        reader = _READERS[name]
        rows = reader.read(Layout(data_dir, reader.NEEDS), config)
        dataset = Dataset(name, rows, reader.PAPER_COUNTS)
    check_rows(dataset.rows, config.prep.limits.text_chars)
    return dataset
