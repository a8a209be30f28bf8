"""Stage 1: a teacher that knows the label plays the training split.

    sieve teacher --config=demo
    sieve teacher --config=fakesv --data_dir=FakeSV --dry_run

It prepares the evidence first, if that is missing. The paper's presets call a paid endpoint.
The same command resumes, and repeats no finished call.
"""

from sieve_jax.cli.command import RUN_FLAGS, Command
from sieve_jax.cli.run_flags import define_paid_flags, emit_step, train_to

command = Command(__doc__, RUN_FLAGS)
define_paid_flags(command, limit=True)


def main() -> None:
    emit_step(command, train_to(command, "teacher"), "teacher")


if __name__ == "__main__":
    command.run(main)
