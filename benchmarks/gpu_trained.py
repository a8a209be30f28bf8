"""What drafting earns with a trained agent that samples freely, rather than with a script."""

from pathlib import Path

from sieve_jax.agent.episode import Episode
from sieve_jax.agent.model_policy import ModelPolicy
from sieve_jax.agent.protocol import Rules
from sieve_jax.agent.rollout import play
from sieve_jax.configs.load import load_config
from sieve_jax.evidence.store import EvidenceStore
from sieve_jax.parallel import sharding
from sieve_jax.runs.loader import ModelLoader

__all__ = ["free_passes"]


def free_passes(run: Path) -> dict[str, float]:
    """A finished run's agent plays its test split on the CPU, at GRPO's temperature."""
    config = load_config(str(run / "config.json"))
    agent, rules = (
        ModelLoader(config).after_grpo(run / "sft_agent", run / "grpo"),
        Rules.from_config(config),
    )
    policy = ModelPolicy(agent, sharding.replicas(agent.mesh)[0], rules)
    examples = EvidenceStore(run / "evidence").split("test")
    play([Episode(e, (i,), config.grpo.temperature) for i, e in enumerate(examples)], policy, rules)
    generated = policy.sampler.generated
    return {"generated": generated, "passes_per_token": policy.sampler.passes / generated}
