"""Times one card's share of the paper's step on a GPU, beside `tuned`. It needs no network.

    python benchmarks/card.py [--out=card.json] [--peers_python=PYTHON] [--models=DIR]
    python benchmarks/card.py --small    # A rehearsal that a CPU can run.

The 8B agent and the 2B verifier have random weights, which take 22 GB of --models or of the temporary
folder. --out is written again after each side, and the command stops at --minutes with what it has.
"""

import dataclasses
import signal
import sys
import tempfile
from pathlib import Path
from typing import Any, NoReturn

from absl import flags

from engine.compare import compare, describe, sides_agree, use_random_weights
from engine.workload import ONE_CARD
from sieve_jax.cli.command import Command
from sieve_jax.configs.load import load_config
from sieve_jax.errors import UserError
from sieve_jax.files import write_json
from sieve_jax.models.families import qwen3_vl_stand_ins as stand_ins

command = Command(__doc__)
_FLAGS: dict = {"flag_values": command.flags}
flags.DEFINE_string("out", "card.json", "Where the figures go.", **_FLAGS)
flags.DEFINE_string("models", None, "A folder that keeps the random weights.", **_FLAGS)
flags.DEFINE_float("minutes", 15, "When to stop.", lower_bound=0.01, **_FLAGS)
flags.DEFINE_bool("small", False, "Two narrow layers, and cuDNN emulated.", **_FLAGS)
flags.DEFINE_list("peers", ["tuned"], "Empty, to time ours alone.", **_FLAGS)
flags.DEFINE_string("peers_python", sys.executable, "The Python that has torch and PEFT.", **_FLAGS)

_CASE = {
    "uneven": True,
    "transcript": "full",
    "dtype": "bfloat16",
    "repeats": 1,
    "rollout_only": False,
}
_SMALL = {
    "agent.model": "Qwen/Qwen3-VL-small",
    "verifier.model": "Qwen/Qwen3-VL-small",
    "protocol.frame_pixels": 8192,
    "protocol.thumbnail_pixels": 4096,
    "runtime.attention": "cudnn_emulated",
    "runtime.page_tokens": 256,
    "runtime.prefill_tokens": 1024,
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
    stand_ins.RELEASED["Qwen/Qwen3-VL-small"] = 2, 32, 64, 16, True, (2, 64, 64, [0])
    config = load_config("fakesv", _SMALL if given.small else {})
    workload = dataclasses.replace(ONE_CARD, groups=(0, 1), rollouts=2) if given.small else ONE_CARD
    with tempfile.TemporaryDirectory() as folder:
        use_random_weights(config, command.path("models") or Path(folder), given.peers_python)
        compared = compare(config, workload, given.flag_values_dict() | _CASE, record)
    record(compared | {"finished": True})
    command.emit(found, describe(compared))
    fused = compared["sides"]["ours"]["kernels"]["sampler"].startswith("cudnn")
    return int(not (fused and sides_agree(compared)))


if __name__ == "__main__":
    command.run(main)
