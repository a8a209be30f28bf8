"""Stage 3, second half: fine-tune the verifier on the kept packages.

    sieve sft_verifier --config=demo

Missing earlier steps run first.
"""

from sieve_jax.cli.command import RUN_FLAGS, Command
from sieve_jax.cli.run_flags import define_paid_flags, emit_step, train_to

command = Command(__doc__, RUN_FLAGS)
define_paid_flags(command)


def main() -> None:
    emit_step(command, train_to(command, "sft_verifier"), "sft_verifier")


if __name__ == "__main__":
    command.run(main)
