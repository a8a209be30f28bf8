"""SmolVLM on the transcripts of `manifest.py`, with prompts short enough to train on a CPU.

docs/results.md has the commands, their run time and the scores.
"""

from ml_collections import ConfigDict

from sieve_jax import load_config


def get_config() -> ConfigDict:
    config = load_config("smol")
    config.name = "tutorials"
    config.env.reads = 3
    config.protocol.update(notes=False, thumbnail_pixels=0, reply_tokens=24)
    config.prompts.update(
        agent="Read a video's speech until you can tell whether it answers the description.{notes}",
        verifier="Real if the evidence matches the description, else Fake.",
    )
    for model in (config.agent, config.verifier):
        model.lora.update(rank=8, alpha=16.0, dropout=0.0)  # Both cost a CPU much.
    config.teacher.update(rule="among", temperatures=(0.2,))
    config.sft_agent.update(epochs=0.06, generated=0)
    config.sft_verifier.update(epochs=1.0, batch=8, learning_rate=3e-4, agent_rollouts=0)
    config.grpo.update(steps=10, examples=4, group=4)
    return config
