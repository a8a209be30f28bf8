"""Prints the records that `prepare` wrote.

sieve show DIR [--json]

DIR is the folder of records, or a run that holds one.
"""

from pathlib import Path

from sieve_jax.cli.command import Command
from sieve_jax.errors import UserError

command = Command(__doc__, arguments=1)


def main() -> None:
    from data_prep.summary import example_json, example_text
    from sieve_jax.evidence.store import EvidenceStore

    if not command.arguments:
        raise UserError("Give the folder that `prepare` wrote: sieve show DIR")
    folder = Path(command.arguments[0]).expanduser()
    store = EvidenceStore(folder if EvidenceStore.exists(folder) else _of_run(folder))
    store.verify()
    for split in store.splits:
        for example in store.split(split):
            shown = example_json(example)
            command.emit(shown, example_text(shown))


def _of_run(folder: Path) -> Path:
    return folder / "evidence" if (folder / "evidence").is_dir() else folder


if __name__ == "__main__":
    command.run(main)
