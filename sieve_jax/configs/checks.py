"""Refuses settings that could only fail later, or train something other than what was meant."""

from ml_collections import ConfigDict

from sieve_jax.configs.teaching import check_teaching
from sieve_jax.errors import UserError

__all__: list[str] = []

_CHOICES = {
    "data.dataset": ("synthetic", "fakesv", "fakett", "fakevv"),
    "protocol.transcript": ("full", "compact"),
    "agent.dtype verifier.dtype": ("bfloat16", "float32"),
    "teacher.kind judge.kind": ("rules", "local", "endpoint"),
    "sft_agent.trains sft_verifier.trains": ("adapters", "decoder"),
    "runtime.attention": ("auto", "blockwise", "cudnn", "cudnn_emulated", "splash"),
}
_RANGES = [
    (
        "above 0",
        lambda x: x > 0,
        """env.reads protocol.context protocol.reply_tokens protocol.frame_pixels
        protocol.thumbnail_pixels protocol.note_words protocol.note_cjk_chars agent.lora.rank
        verifier.lora.rank sft_agent.batch sft_verifier.batch sft_agent.epochs sft_verifier.epochs
        sft_agent.max_grad_norm sft_verifier.max_grad_norm grpo.max_grad_norm grpo.steps
        grpo.examples grpo.batch grpo.temperature reward.novel_chars_target reward.images_target
        reward.visual_reads_target reward.slots_target reward.channels_target reward.reads_target
        runtime.model_shards runtime.micro_batch_tokens runtime.wave runtime.max_skipped_steps""",
    ),
    (
        "0 or more",
        lambda x: x >= 0,
        """env.images sft_agent.generated sft_verifier.agent_rollouts sft_agent.learning_rate
        sft_verifier.learning_rate grpo.learning_rate grpo.kl_weight eval.temperature
        data.synthetic.train data.synthetic.val data.synthetic.test runtime.cache_tokens
        runtime.feature_cache_gb runtime.checkpoint_minutes runtime.validate_every
        runtime.split_tokens""",
    ),
    (
        "at least 0 and under 1",
        lambda x: 0 <= x < 1,
        "agent.lora.dropout verifier.lora.dropout sft_agent.warmup sft_verifier.warmup",
    ),
    ("from 0 to 2147483647", lambda x: 0 <= x < 2**31, "seed data.synthetic.seed"),
    ("from 0 to 15", lambda x: 0 <= x < 16, "runtime.draft_tokens"),
    ("above 0 and at most 1", lambda x: 0 < x <= 1, "eval.top_p"),
    ("2 or more, since advantages compare rollouts", lambda x: x >= 2, "grpo.group"),
    (
        "1, or the update would score another policy than was sampled",
        lambda x: x == 1,
        "grpo.top_p",
    ),
    (
        "a power of two, 16 or more",
        lambda x: x >= 16 and x.bit_count() == 1,
        "runtime.page_tokens runtime.prefill_tokens",
    ),
]


def check_config(config: ConfigDict) -> None:
    for names, choices in _CHOICES.items():
        for name in names.split():
            if config[name] not in choices:
                raise _refusal(config, name, "one of " + ", ".join(choices))
    for wanted, holds, names in _RANGES:
        for name in names.split():
            if not holds(config[name]):
                raise _refusal(config, name, wanted)
    check_teaching(config)


def _refusal(config: ConfigDict, name: str, wanted: str) -> UserError:
    return UserError(f"config.{name} is {config[name]!r}. It must be {wanted}.")
