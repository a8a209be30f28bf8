"""Stage 3, first half: keep the packages that agree with their label.

    sieve judge --config=demo
    sieve judge --config=fakesv --limit=10

Missing earlier steps run first. The same command resumes, and repeats no finished call.
"""

from sieve_jax.cli.command import RUN_FLAGS, Command
from sieve_jax.cli.run_flags import define_paid_flags, emit_step, train_to

command = Command(__doc__, RUN_FLAGS)
define_paid_flags(command, limit=True)


def main() -> None:
    emit_step(command, train_to(command, "judge"), "judge")


if __name__ == "__main__":
    command.run(main)
