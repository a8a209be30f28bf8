"""The released functions that took a whole run, on top of the step graph."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from sieve_jax.cli.command import Command
from sieve_jax.cli.run_flags import train_to
from sieve_jax.configs.load import flatten
from sieve_jax.diagnostics.preflight import preflight
from sieve_jax.errors import UserError
from sieve_jax.models.hub import model_spec
from sieve_jax.parallel import hosts
from sieve_jax.parallel.out_of_memory import explained_memory_errors
from sieve_jax.runs import costs, step_record
from sieve_jax.runs import run as today
from sieve_jax.runs.finishing import run_step
from sieve_jax.runs.graph import STEPS
from sieve_jax.runs.loader import SCRATCH, ModelLoader
from sieve_jax.runs.players import check_player, run_player
from sieve_jax.runs.sources import Sources
from sieve_jax.stages.judge import judge, judge_for
from sieve_jax.stages.trajectories import TrainingSet, Trajectory
from sieve_jax.workflows.train import steps_ahead

__all__: list[str] = []


class Run(today.Run):
    def __init__(
        self,
        config: ConfigDict,
        workdir: Path,
        sources: Sources | None = None,
        shelf: ModelLoader | None = None,
    ) -> None:
        super().__init__(config, workdir, sources, shelf)


def step(
    self: Run, name: str, depends_on: str, inputs: dict[str, Any], make: Callable[[Path], object]
) -> Path:
    def work() -> None:
        hosts.on_lead(self.save)
        with explained_memory_errors(name):
            make(self.workdir / name)

    evidence = {"fingerprint": self.evidence.fingerprint[:16], **self.evidence.source}
    settings = step_record.select(self.config, depends_on)
    settings |= flatten({"input": {"evidence": evidence, **inputs}})
    return run_step(self.workdir / name, settings, work)


def check_data(self: Run) -> None:
    if problems := preflight(self, []).problems:
        raise UserError("\n".join(problems))


def train_until(command: Command, step: str, roles: tuple[str, ...] = ()) -> today.Run:
    return train_to(command, "agent_rollouts" if step == "sft_agent" else step)


def teacher(run: Run, limit: int | None = None) -> Path:
    return run.make("teacher", limit)


def sft_agent(run: Run) -> Path:
    return run.make("sft_agent")


def agent_rollouts(run: Run) -> Path:
    return run.make("agent_rollouts")


def judged(run: Run, limit: int | None = None) -> Path:
    return run.make("judge", limit)


def sft_verifier(run: Run) -> Path:
    return run.make("sft_verifier")


def grpo(run: Run) -> Path:
    return run.make("grpo")


def check_inputs(run: Run, roles: Sequence[str] = ("agent", "verifier")) -> None:
    check_data(run)
    for role in roles:
        if run.config[role].model != SCRATCH and not step_record.is_done(run.folder(f"sft_{role}")):
            model_spec(run.config[role].model)


def check_players(run: Run, roles: Sequence[str]) -> None:
    for role in roles:
        check_player(role, run.config[role], role in run.paid_steps)


def journal_path(run: Run, role: str) -> Path:
    return run._calls(role)


def roles_ahead(run: Run, last: str) -> list[str]:
    return [name for name in steps_ahead(run, last) if STEPS[name].estimate]


def estimates(run: Run, roles: Sequence[str], limit: int | None = None) -> dict[str, Any]:
    return run.estimates(roles, limit)


def require_consent(run: Run, roles: Sequence[str]) -> None:
    costs.refuse_unasked(run.estimates([role for role in roles if role not in run.paid_steps]))


def refuse_second_bill(run: Run, role: str, depends_on: str) -> None:
    if run.config[role].kind == "endpoint" and run._calls(role).exists():
        costs.refuse_second_bill(run.workdir / role, step_record.select(run.config, depends_on))


def run_teacher(run: Run, folder: Path, limit: int | None = None) -> None:
    run._work("teacher", folder, limit)


def run_judge(
    run: Run, candidates: Sequence[Trajectory], folder: Path, limit: int | None = None
) -> None:
    require_consent(run, ["judge"])
    training = TrainingSet(run.evidence)

    def work(player: Any) -> Any:
        decide = judge_for(player, run.rules, run.config.judge)
        return judge(training, training.of_first(limit, candidates), decide)

    scale = limit and len(training) / limit
    run_player("judge", work, folder, run.config, run._calls("judge"), scale)
