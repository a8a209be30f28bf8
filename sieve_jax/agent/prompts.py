"""The system prompts, put together from a config's texts."""

import re

from sieve_jax.agent.protocol import Rules
from sieve_jax.configs.prompts import PLACEHOLDER
from sieve_jax.evidence.records import Label

__all__ = ["agent_prompt", "judge_prompt", "teacher_prompt", "verifier_prompt"]


def agent_prompt(rules: Rules) -> str:
    compact, texts = rules.transcript == "compact", rules.texts
    notes = _fill(texts["notes"], words=str(rules.note_words), characters=str(rules.note_cjk_chars))
    return _fill(
        texts["agent"],
        channels=_channels(rules),
        memory=texts["memory"] * (rules.notes and not compact),
        compact=texts["compact"] * compact,
        notes=notes * rules.notes,
    )


def teacher_prompt(rules: Rules, label: Label) -> str:
    """The agent's prompt and a private hint. It is in no trajectory, and is never trained on."""
    hint = rules.texts[f"hint_{label}"]
    return _fill(rules.texts["teacher"], agent=agent_prompt(rules), hint=hint)


def verifier_prompt(rules: Rules) -> str:
    return _fill(rules.texts["verifier"], channels=_channels(rules))


def judge_prompt(rules: Rules) -> str:
    return _fill(rules.texts["judge"], channels=_channels(rules))


def _channels(rules: Rules) -> str:
    lines = filter(str.strip, rules.texts["channels"].splitlines())
    return "\n".join(f"- {line.strip('- ')}" for line in lines)


def _fill(template: str, **values: str) -> str:
    """An empty value takes its line with it. Other braces are plain text."""
    for name in (name for name, value in values.items() if not value):
        template = re.sub(rf"(?m)^\{{{name}\}}$\n?", "", template)
    return PLACEHOLDER.sub(lambda found: values[found[1]], template).strip()
