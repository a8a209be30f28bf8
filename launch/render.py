"""Render short videos of the search task, to try the whole pipeline without a dataset.

    sieve render rendered --videos=240
    sieve grpo --config=rendered --manifest=rendered/manifest.csv

It needs the `prep` extra and espeak-ng. A rerun writes only the videos that are missing.
"""

from pathlib import Path

from sieve_jax.cli.command import Command
from sieve_jax.errors import UserError

command = Command(__doc__, arguments=1)
command.flag("videos", 240, "How many, of 25 s each.", "integer", lower_bound=1, upper_bound=10**5)
command.flag("seed", 0, "Another gives other videos.", "integer", lower_bound=0)


def main() -> None:
    if not command.arguments:
        raise UserError("Give the folder to write: sieve render DIR")
    from data_prep.render import render

    manifest = render(
        Path(command.arguments[0]).expanduser(), command.flags.videos, command.flags.seed
    )
    command.emit({"manifest": str(manifest)}, f"The videos are listed in {manifest}.")


if __name__ == "__main__":
    command.run(main)
