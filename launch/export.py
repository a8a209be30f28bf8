"""Write a run's adapters in PEFT's format, for transformers or for another run.

    sieve export --workdir=runs/demo
    sieve export --workdir=runs/fakesv --best --out=adapters

Each finished stage gets a folder: sft_agent, sft_verifier and grpo.
"""

from sieve_jax.cli.command import Command
from sieve_jax.cli.run_flags import open_run

command = Command(__doc__, ["config", "workdir", "agent", "verifier"])
command.flag("out", None, "Where to write. Default: <workdir>/export.")
command.flag("best", False, "GRPO's step of best validation reward, not its last.")


def main() -> None:
    run = open_run(command)
    from sieve_jax.workflows.export import export

    folders = export(run, command.path("out") or run.workdir / "export", command.flags.best)
    command.emit(folders, "\n".join(f"{step}: {folder}" for step, folder in folders.items()))


if __name__ == "__main__":
    command.run(main)
