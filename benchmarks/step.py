"""One GRPO step on one device: ours, beside transformers + PEFT.

    python benchmarks/step.py --uneven --transcript=compact --peers=tuned --repeats=3 [--json]
    python benchmarks/step.py --quick

The models are those of --config, by default smol's. Every side has the same weights in one --dtype,
the same rank-32 adapter and the same tokens: replies are fixed, and each side still decodes them.
Ours drafts the protocol's tags, as it always does, and never the script. Each side is a process,
with the same warm-up and the same allocator settings.
`usual` generates from the whole chat every turn; `tuned` keeps its cache and its image features.
With --peers= ours runs alone. --rollout_only times our rollout alone, to compare --reads or
--examples. On a CPU without bfloat16 instructions, pass --dtype=float32: torch's bfloat16 products
are tens of times slower there, which would flatter us.
"""

import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from absl import flags

from sieve_jax.cli.command import Command
from sieve_jax.cli.startup import _KEPT_BYTES
from sieve_jax.errors import AlreadyReported, UserError
from sieve_jax.models.hub import model_spec

command = Command(__doc__, shared=["config"])
command.flags.set_default("config", "smol")
_FLAGS: dict = {"flag_values": command.flags}
flags.DEFINE_bool("quick", False, "4 rollouts of 3 reads on 4 slots, not 8 of 8 on 10.", **_FLAGS)
flags.DEFINE_bool("uneven", False, "Rollouts of 4 to 16 reads, and old log-probs.", **_FLAGS)
flags.DEFINE_integer("repeats", 1, "Timed steps, of which medians are taken.", 1, **_FLAGS)
flags.DEFINE_enum("transcript", "full", ["full", "compact"], "The transcript's form.", **_FLAGS)
flags.DEFINE_enum("dtype", "bfloat16", ["bfloat16", "float32"], "Of every side.", **_FLAGS)
flags.DEFINE_list("peers", ["usual", "tuned"], "Any of usual, tuned.", **_FLAGS)
flags.DEFINE_integer("reads", None, "Reads a rollout, of which 3 in 8 are visual.", 2, 24, **_FLAGS)
flags.DEFINE_integer("examples", 1, "Groups in the step. Peers take one.", 1, **_FLAGS)
flags.DEFINE_bool("rollout_only", False, "No peers, verifier or update.", **_FLAGS)
flags.DEFINE_bool("random_weights", False, "For Qwen3-VL: download nothing.", **_FLAGS)
flags.DEFINE_bool("rehearse", False, "Warm up on the whole step, not on two rollouts.", **_FLAGS)
flags.DEFINE_bool("recompute", False, "Peers recompute activations, to fit memory.", **_FLAGS)
flags.DEFINE_string("peers_python", sys.executable, "The Python that has torch and PEFT.", **_FLAGS)
flags.register_validator("peers", lambda p: set(p) <= {"usual", "tuned"}, **_FLAGS)

_UNEVEN_READS = 4, 6, 7, 8, 8, 9, 11, 16
_ALLOCATOR = dict.fromkeys(("MALLOC_MMAP_THRESHOLD_", "MALLOC_TRIM_THRESHOLD_"), str(_KEPT_BYTES))
_AGREEMENT = 0.1  # Mean gap of log-probs in nats, and relative gap of the gradient's norm.


def in_a_child(python: str, function: str, *arguments: Any) -> tuple[Any, int]:
    """What `module.function` returns in a new process, and that process's peak memory in bytes."""
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(pickle.dumps(arguments))
        child = [python, str(Path(__file__).with_name("step_child.py")), function, file.name]
        status = subprocess.run(
            child, stdout=2, env=os.environ | _ALLOCATOR, check=False
        ).returncode
        if status < 0:
            raise UserError(f"{function} was ended by signal {-status}. Did memory run out?")
        if status:
            raise AlreadyReported
        return pickle.load(file)


def _side(name: str, python: str, function: str, *arguments: Any) -> dict[str, Any]:
    found, host_bytes = in_a_child(python, function, *arguments)
    runs = found["runs"] = [run | {"step": sum(run.values())} for run in found["runs"]]
    found["seconds"] = {phase: float(np.median([run[phase] for run in runs])) for phase in runs[0]}
    for run in runs:
        print(f"{name}:", *(f"{phase} {s:.1f} s" for phase, s in run.items()), file=sys.stderr)
    found["peak_gib"] = (found.pop("device_peak_bytes") or host_bytes) / 2**30
    return found


def _use_random_weights(config: Any, folder: Path, python: str) -> None:
    from step_work import write_stand_in

    from sieve_jax.agent.protocol import Rules
    from sieve_jax.models.families.qwen3_vl_stand_ins import RELEASED

    for role in (config.agent, config.verifier):
        if role.model not in RELEASED:
            raise UserError(f"--random_weights knows {', '.join(RELEASED)}; not {role.model}.")
        place = folder / role.model
        if not place.exists():
            write_stand_in(place, role.model, Rules.from_config(config))
            in_a_child(python, "step_peers.write_random_weights", str(place))
        role.model = str(place)


def compare(
    config: Any, given: dict[str, Any], record: Callable[[dict[str, Any]], None] = lambda _: None
) -> dict[str, Any]:
    """Runs each side, under flags' values by name. `record` gets ours before the peers start."""
    group, reads, slots = (4, 3, 4) if given["quick"] else (8, 8, 10)
    case = given | {"reads": [given["reads"] or reads] * group, "slots": slots}
    if given["uneven"]:
        case |= {"reads": _UNEVEN_READS[:group], "slots": 10}
    case |= {"agent": config.agent.model, "verifier": config.verifier.model}
    names, python = [] if given["rollout_only"] else given["peers"], given["peers_python"]
    with tempfile.TemporaryDirectory() as folder:
        if given["random_weights"]:
            _use_random_weights(config, Path(folder), python)
        for role in (config.agent, config.verifier):
            model_spec(role.model)
        ours = _side("ours", sys.executable, "step_ours.measure", case, config.to_dict(), folder)
        work, logps = case | ours.pop("work"), ours.pop("logps")
        ours["share_of_peak"] = {
            phase: flops / ours["seconds"][phase] / ours["peak_gflops"] / 1e9
            for phase, flops in ours["flops"].items()
        }
        record({"case": case, "sides": {"ours": ours}})
        peers = {name: _side(name, python, "step_peers.measure", name, work) for name in names}

    for peer in peers.values():
        peer["logp_gap"] = float(np.abs(np.subtract(peer.pop("logps"), logps)).mean())
        peer["gradient_gap"] = abs(peer["grad_norm"] / ours["grad_norm"] - 1)
    speedup = {
        name: {phase: peer["seconds"][phase] / s for phase, s in ours["seconds"].items()}
        for name, peer in peers.items()
    }
    return {"case": case, "sides": {"ours": ours, **peers}, "speedup": speedup}


def sides_agree(found: dict[str, Any]) -> bool:
    peers = (found["sides"][name] for name in found["speedup"])
    return all(peer[gap] <= _AGREEMENT for peer in peers for gap in ("logp_gap", "gradient_gap"))


def main() -> int:
    found = compare(command.config(), command.flags.flag_values_dict())
    command.emit(found, describe(found))
    return int(not sides_agree(found))


def describe(found: dict[str, Any]) -> str:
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
    notes = [
        "Decoding took {decoding[seconds]:.1f} s, at {decoding[share_of_bound]:.0%} of the "
        "bandwidth bound ({decoding[peak_gb_a_second]:.0f} GB/s). The device is {device}.",
        "The sampler's attention is {sampling_kernel}, and the update's {kernel}.",
        "It took {passes_per_token:.2f} passes over the weights a token.",
        "Rows have {tokens:.0f} tokens. Compiling took {compile:.0f} s in the warm-up, and "
        "{compile_while_timed:.0f} s after it.",
    ]
    lines += [note.format(**ours) for note in notes]
    return "\n".join(lines)


if __name__ == "__main__":
    command.run(main)
