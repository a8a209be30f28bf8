"""Real pretrained weights on a CPU or a small GPU: SmolVLM-256M as agent and as verifier.

    python launch/grpo.py --config=smol [--manifest=videos.csv]

Without a manifest it trains on generated data. It is sized to try every stage, and is too short
to learn the task. docs/results.md has longer runs that do.
"""

from ml_collections import ConfigDict

from sieve_jax.configs.base import paper_config
from sieve_jax.configs.prep import smol_prep


def get_config() -> ConfigDict:
    config = paper_config("smol")
    config.data.synthetic.update(train=96, val=16, test=64)
    config.prep.update(smol_prep())
    # A full transcript outgrows SmolVLM's context.
    config.protocol.update(transcript="compact", context=8192, reply_tokens=64)
    config.eval.frame_model = ""
    config.teacher.kind = config.judge.kind = "rules"
    config.agent.model = config.verifier.model = "HuggingFaceTB/SmolVLM-256M-Instruct"
    config.teacher.model = config.judge.model = config.agent.model  # For the kind "local".

    config.sft_agent.update(batch=2, learning_rate=1e-3, generated=48)
    config.sft_verifier.update(batch=4, learning_rate=3e-4)
    config.grpo.update(steps=4, examples=2, learning_rate=2e-5)
    config.runtime.update(page_tokens=256, prefill_tokens=1024, wave=16)
    config.runtime.update(draft_tokens=3, feature_cache_gb=1.0, validate_every=0)
    return config
