"""What a GRPO step of --config=fakesv would do on 8 GPUs. It needs no GPU.

    make gpu-compiler
    python benchmarks/gpu.py --card=h100 [--json] [--dump=DIR] [--run=runs/demo]

The product's own code plays and trains on the paper's step, with shapes in place of arrays. The
programs that it calls are compiled for the card and audited, their work is counted, and the step's
seconds are modelled from both.
"""

from pathlib import Path
from typing import Any

from absl import flags
from gpu_compiler import CARDS, audit, compile_only
from gpu_model import ASSUMPTIONS, modelled_seconds

from sieve_jax.cli import startup
from sieve_jax.cli.command import Command

command = Command(__doc__, shared=["config"])
command.flags.set_default("config", "fakesv")
_FLAGS: dict = {"flag_values": command.flags}
flags.DEFINE_enum("card", "h100", list(CARDS), "The card to compile for.", **_FLAGS)
flags.DEFINE_bool("shuffled", False, "Groups in random order, not every eighth alike.", **_FLAGS)
flags.DEFINE_string("run", None, "Also count the passes of this run's agent.", **_FLAGS)
flags.DEFINE_string("dump", None, "A folder for decode.txt, prefill.txt and update.txt.", **_FLAGS)

_CARDS_A_HOST = 8


def main() -> None:
    startup.start()
    card = CARDS[command.flags.card]
    cards = compile_only(card, _CARDS_A_HOST)
    import gpu_counts
    from gpu_drive import drive
    from gpu_trained import free_passes

    found: dict[str, Any] = {"card": card.name}
    if run := command.path("run"):
        found["trained_agent"] = free_passes(run)
    step = drive(command.config(), cards, card, command.flags.shuffled)
    for name, call in gpu_counts.typical_calls(step).items():
        found[name] = _audited(call.compile(), name, command.path("dump"))
    works = gpu_counts.works(step, found)
    found["counts"] = gpu_counts.counts(step)
    phases = modelled_seconds(works, step.uploaded, found["counts"]["replies"], card)
    found |= {"modelled_seconds": sum(phases.values()), "modelled_phases": phases}
    found["assumptions"] = ASSUMPTIONS
    command.emit(found, _describe(found))


def _audited(compiled: Any, name: str, dump: Path | None) -> dict[str, Any]:
    text = compiled.as_text()
    if dump:
        dump.mkdir(parents=True, exist_ok=True)
        (dump / f"{name}.txt").write_text(text)
    return audit(text) | {
        "fused_attention": "__cudnn$fmha" in text,
        "temporary_bytes": compiled.memory_analysis().temp_size_in_bytes,
    }


def _describe(found: dict[str, Any]) -> str:
    titles = {
        "decode": "Compiled, a pass of decoding",
        "prefill": "Compiled, a prefill",
        "update": "Compiled, a micro-batch of the update",
        "counts": "Counted",
        "trained_agent": "Counted, with the agent of --run sampling freely",
        "modelled_phases": f"Modelled, not measured: {found['modelled_seconds']:.0f} seconds a step",
        "assumptions": "The model assumes",
    }
    lines = [f"{_CARDS_A_HOST} x {found['card']}"]
    for section, title in titles.items():
        if section in found:
            lines += [title, *(f"  {name:<28}{n:>12.4g}" for name, n in found[section].items())]
    return "\n".join(lines)


if __name__ == "__main__":
    command.run(main)
