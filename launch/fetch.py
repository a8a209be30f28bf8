"""Download every model that a preset needs, so that compute nodes can be offline.

    sieve fetch --config=fakesv
    sieve fetch --config=smol --noprep

Afterwards every command works with HF_HUB_OFFLINE=1, given the same HF_HOME.
"""

from sieve_jax.cli import startup
from sieve_jax.cli.command import Command

command = Command(__doc__, ["config", "workdir"])
command.flag("prep", True, "Fetch the models that prepare videos too.")


def main() -> None:
    config = command.config()
    startup.start()
    from sieve_jax.workflows.fetch import fetch

    folders = fetch(config, command.flags.prep)
    lines = [f"{name}: {folder}" for name, folder in folders.items()]
    command.emit(folders, "\n".join(lines) or f"{config.name} needs no download.")


if __name__ == "__main__":
    command.run(main)
