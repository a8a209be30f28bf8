"""Tries one GPU, with no network: every kernel against its reference, then a step beside `tuned`.

    python benchmarks/card.py [--out=card.json] [--peers_python=PYTHON]
    python benchmarks/card.py --small    # A rehearsal that a CPU can run.

The step is that of `step.py`, with the paper's 8B agent and 2B verifier and random weights, which
take 22 GB of the temporary folder. --out is written again after each part, and the command stops at
--minutes with what it has.
"""

import signal
import sys
import tempfile
from pathlib import Path
from typing import Any, NoReturn

import step
from absl import flags

from sieve_jax.cli.command import Command
from sieve_jax.configs.load import load_config
from sieve_jax.errors import UserError
from sieve_jax.files import write_json
from sieve_jax.models.families import qwen3_vl_stand_ins as stand_ins
from sieve_jax.models.hub import read_spec

command = Command(__doc__)
_FLAGS: dict = {"flag_values": command.flags}
flags.DEFINE_string("out", "card.json", "Where the figures go.", **_FLAGS)
flags.DEFINE_float("minutes", 8.75, "When to stop.", lower_bound=0.01, **_FLAGS)
flags.DEFINE_bool("small", False, "Two narrow layers, and cuDNN emulated.", **_FLAGS)
flags.DEFINE_string("peers_python", sys.executable, "The Python that has torch and PEFT.", **_FLAGS)

# Compact, so that the peer's activations fit without recomputing.
_STEP = {"random_weights": True, "rehearse": True, "transcript": "compact", "peers": ["tuned"]}
_SMALL = {
    "agent.model": "Qwen/small",
    "verifier.model": "Qwen/small",
    "protocol.frame_pixels": 65_536,
    "runtime.attention": "cudnn_emulated",
    "runtime.page_tokens": 128,
    "runtime.prefill_tokens": 512,
    "runtime.cache_tokens": 32_768,
}


def main() -> int:
    given, found = command.flags, dict[str, Any](finished=False)

    def record(figures: dict[str, Any]) -> None:
        found.update(figures)
        write_json(Path(given.out).expanduser(), found)

    def stop(*_: Any) -> NoReturn:
        raise UserError(f"Stopped after {given.minutes:g} minutes. {given.out} has what was done.")

    record({})
    signal.signal(signal.SIGALRM, stop)
    signal.setitimer(signal.ITIMER_REAL, 60 * given.minutes)
    stand_ins.RELEASED["Qwen/small"] = 2, 32, 64, 16, True, (2, 64, 64, [0])
    config = load_config("fakesv", _SMALL if given.small else {})
    with tempfile.TemporaryDirectory() as folder:
        specs = {
            name: read_spec(stand_ins.write_stand_in(Path(folder), name) / "config.json").decoder
            for name in (config.agent.model, config.verifier.model)
        }
    kernels, _ = step.in_a_child(sys.executable, "card_kernels.check", specs, config.runtime)
    record({"kernels": kernels})

    options = step.command.flags.flag_values_dict() | _STEP
    options |= {"quick": given.small, "peers_python": given.peers_python}
    compared = step.compare(config, options, record)
    record(compared | {"finished": True})
    lines = ["{model}, {use}: {kernel} is {verdict}".format(**check) for check in kernels]
    command.emit(found, "\n".join([*lines, step.describe(compared)]))
    return int(not (step.sides_agree(compared) and all(check["ok"] for check in kernels)))


if __name__ == "__main__":
    command.run(main)
