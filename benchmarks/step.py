"""One GRPO step of SmolVLM-256M: ours, beside transformers + PEFT.

    python benchmarks/step.py [--json] [--quick] [--transcript=compact] [--peers=tuned]

Every side has the same weights in bfloat16, the same rank-32 adapter and the same tokens: replies
are fixed, and each side still runs a decode step for every token of them. Each side is a process.
`usual` generates from the whole chat every turn; `tuned` keeps its cache and its image features.
With --peers= ours runs alone. --rollout_only times our rollout alone, to compare --reads or
--examples.
"""

import concurrent.futures
import multiprocessing
import resource
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from absl import flags

from sieve_jax.configs.flags import Command

command = Command(__doc__)
_FLAGS: dict = {"flag_values": command.flags}
flags.DEFINE_bool("quick", False, "4 rollouts of 3 reads on 4 slots, not 8 of 8 on 10.", **_FLAGS)
flags.DEFINE_enum("transcript", "full", ["full", "compact"], "The transcript's form.", **_FLAGS)
flags.DEFINE_list("peers", ["usual", "tuned"], "Any of usual, tuned.", **_FLAGS)
flags.DEFINE_integer("reads", None, "Reads a rollout, of which 3 in 8 are visual.", 2, 24, **_FLAGS)
flags.DEFINE_integer("examples", 1, "Groups in the step. Peers take one.", 1, **_FLAGS)
flags.DEFINE_bool("rollout_only", False, "No peers, verifier or update.", **_FLAGS)
flags.register_validator("peers", lambda p: set(p) <= {"usual", "tuned"}, **_FLAGS)

_AGREEMENT = 0.1  # Mean gap of log-probs in nats, and relative gap of the gradient's norm.


def _side(name: str, *arguments: Any) -> dict[str, Any]:
    if name == "ours":
        from step_ours import measure

        found = measure(*arguments)
    else:
        from step_peers import measure as measure_peer

        found = measure_peer(name, *arguments)
    return found | {"peak_gib": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20}


def _in_child(name: str, *arguments: Any) -> dict[str, Any]:
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(1, context) as pool:
        found = pool.submit(_side, name, *arguments).result()
    print(f"{name}:", *(f"{k} {s:.1f} s" for k, s in found["seconds"].items()), file=sys.stderr)
    return found


def main() -> int:
    given = command.flags
    group, reads, slots = (4, 3, 4) if given.quick else (8, 8, 10)
    case = {"group": group, "reads": given.reads or reads, "slots": slots}
    case |= {"transcript": given.transcript, "examples": given.examples}
    case |= {"rollout_only": given.rollout_only}
    names = [] if given.rollout_only else given.peers
    with tempfile.TemporaryDirectory() as folder:
        ours = _in_child("ours", case, Path(folder))
        work = ours.pop("work")
        peers = {name: _in_child(name, work, Path(folder)) for name in names}

    logps = ours.pop("logps")
    for side in (ours, *peers.values()):
        side["seconds"]["step"] = sum(side["seconds"].values())
    for peer in peers.values():
        peer["logp_gap"] = float(np.abs(np.subtract(peer.pop("logps"), logps)).mean())
        peer["gradient_gap"] = abs(peer["grad_norm"] / ours["grad_norm"] - 1)
    speedup = {
        name: {phase: peer["seconds"][phase] / s for phase, s in ours["seconds"].items()}
        for name, peer in peers.items()
    }
    found = {"case": case, "sides": {"ours": ours, **peers}, "speedup": speedup}
    command.emit(found, _describe(found))
    return int(any(max(p["logp_gap"], p["gradient_gap"]) > _AGREEMENT for p in peers.values()))


def _describe(found: dict[str, Any]) -> str:
    def line(name: str, values: dict[str, float], unit: str) -> str:
        return f"{name:<16}" + "".join(f"{value:>9.1f}{unit}" for value in values.values())

    ours = found["sides"]["ours"]
    lines = [" " * 16 + "".join(f"{phase:>10}" for phase in ours["seconds"])]
    for name, side in found["sides"].items():
        lines.append(f"{line(name, side['seconds'], 's')}   peak {side['peak_gib']:.1f} GiB")
    for name, ratios in found["speedup"].items():
        gaps = "log-probs {logp_gap:.3f} apart, gradient norms {gradient_gap:.1%}"
        lines.append(
            f"{line(f'against {name}', ratios, 'x')}   {gaps.format(**found['sides'][name])}"
        )
    shares = {phase: 100 * share for phase, share in ours["share_of_peak"].items()}
    lines.append(line("TFLOP needed", {phase: n / 1e12 for phase, n in ours["flops"].items()}, " "))
    lines.append(f"{line('share of peak', shares, '%')}   of {ours['peak_gflops']:.0f} GFLOP/s")
    lines.append(
        "Rows have {tokens:.0f} tokens. Compiling took {compile:.0f} s before the step, and "
        "{compile_while_timed:.0f} s within it.".format(**ours)
    )
    return "\n".join(lines)


if __name__ == "__main__":
    command.run(main)
