"""A follow-up study: does paying for reads that the verdict needs make the agent read less?

    python examples/necessity.py runs/demo runs/necessity

From the first run's stages 1 to 3, it trains GRPO under a necessity reward, under DAPO, and under
both. It sets them beside the paper's method and a rule-based policy, and prints the paired tests
as a LaTeX table.
"""

import os
import sys
from pathlib import Path

import jax
import jax.numpy as jnp

import sieve_jax


def necessity(rollout: sieve_jax.Rollout) -> jax.Array:
    """How far the true label's probability falls without a read, as a mean over the reads."""
    fall = jnp.where(rollout.is_fake, 1, -1) * (rollout.p_fake - jnp.asarray(rollout.p_without))
    return fall.sum() / jnp.maximum(rollout.stats.reads, 1)


def longest_texts(episode: sieve_jax.Episode) -> sieve_jax.Address | None:
    """Reads the three longest texts, and stops."""
    if len(episode.package) == 3:
        return None
    return max(episode.legal, key=lambda cell: len(episode.evidence[cell].text), default=None)


def study(finished: Path, workdir: Path) -> Path:
    config = sieve_jax.load_config(str(finished / "config.json"))
    lent = sieve_jax.Sources(evidence=finished, agent=finished, verifier=finished)
    here = os.path.relpath(__file__)
    reward, algorithm = {f"{here}:necessity": 0.5}, {"grpo.algorithm": "dapo"}
    return sieve_jax.sweep(
        sieve_jax.Run(config, workdir, lent),
        {"necessity": reward, "dapo": algorithm, "both": reward | algorithm},
        conditions=[f"{here}:longest_texts"],
    )


if __name__ == "__main__":
    tables = study(*map(Path, sys.argv[1:]))
    print((tables / "variants.tex").read_text())
