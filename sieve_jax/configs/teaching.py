"""Settings of the teacher (stage 1) and the judge (stage 3)."""

import re
import urllib.parse
from typing import Any

from ml_collections import ConfigDict

from sieve_jax.errors import UserError

__all__ = ["judge_defaults", "shaping_settings", "teacher_defaults"]

# The settings that shape the answers, by kind. The others say only how to get them.
_SHAPING = {
    "rules": "",
    "local": "model dtype constrained",
    "endpoint": "model reasoning_effort reply_tokens",
}
_RANGES = {
    "concurrency": (1, 1000),
    "timeout": (0.01, 86_400),
    "retries": (0, 1000),
    "reply_tokens": (0, 10**7),
    "token_budget": (0, 10**15),
    "max_failed": (0, 10**9),
}


def teacher_defaults() -> dict[str, Any]:
    player = _player("gpt-5.5", "https://api.openai.com/v1", "OPENAI_API_KEY")
    # Ours: GPT-5 models take a temperature only while they do not reason.
    return player | {"temperatures": (0.2, 0.7), "reasoning_effort": "none", "reply_tokens": 1024}


def judge_defaults() -> dict[str, Any]:
    player = _player("kimi-k2.5", "https://api.moonshot.ai/v1", "MOONSHOT_API_KEY")
    return player | {"temperature": 0.0}  # Ours.


def _player(model: str, base_url: str, key_variable: str) -> dict[str, Any]:
    return {
        "kind": "endpoint",  # Or "local": on our own sampler. Or "rules": no model at all.
        "model": model,
        # Of a local model:
        "dtype": "bfloat16",
        "constrained": True,  # Every reply is well formed, and every read legal.
        # Of an endpoint:
        "base_url": base_url,
        "key_variable": key_variable,  # The environment variable's name. Empty: no key is sent.
        "reasoning_effort": "",  # Empty: none is sent.
        "reply_tokens": 8192,  # Reasoning included. 0: no limit is sent.
        "concurrency": 16,
        "timeout": 300.0,  # Seconds.
        "retries": 8,
        "token_budget": 0,  # Input and output, over all restarts. 0: no limit.
        "max_failed": 0,  # Unanswered calls that a step may finish without.
    }


def shaping_settings(config: ConfigDict, role: str) -> str:
    """The settings of `role`, "teacher" or "judge", that its stored step depends on."""
    kind = config[role].kind
    names = ["kind", "temperatures", *_SHAPING[kind].split()]
    names += ["temperature"] if kind == "endpoint" else []
    return " ".join(f"{role}.{name}" for name in names if name in config[role])


def check_teaching(config: ConfigDict) -> None:
    """Refuses what could only fail later, and any setting that could carry a key into a file."""
    for role in ("teacher", "judge"):
        settings = config[role]
        for name, (least, most) in _RANGES.items():
            if not least <= settings[name] <= most:
                raise UserError(
                    f"config.{role}.{name} is {settings[name]}. It must be from {least} to {most}."
                )
        if settings.dtype not in ("bfloat16", "float32"):
            raise UserError(f"config.{role}.dtype must be bfloat16 or float32.")
        # Neither message repeats the value, which may be a key.
        if not re.fullmatch(r"([A-Z_][A-Z0-9_]*)?", settings.key_variable):
            raise UserError(
                f"config.{role}.key_variable must be the name of an environment variable, in "
                "capitals, like OPENAI_API_KEY. Never give the key itself: settings are stored."
            )
        if settings.base_url and not _is_plain_url(settings.base_url):
            raise UserError(
                f"config.{role}.base_url must look like https://HOST/v1, with no password or query, "
                f"and no /chat/completions. A key goes in the variable that {role}.key_variable names."
            )
    temperatures = config.teacher.temperatures
    if not temperatures or not all(0 <= t <= 2 for t in (*temperatures, config.judge.temperature)):
        raise UserError(
            "config.teacher.temperatures (one or more) and judge.temperature must be from 0 to 2."
        )


def _is_plain_url(text: str) -> bool:
    try:
        url = urllib.parse.urlsplit(text)
        reachable = url.scheme in ("http", "https") and url.hostname and url.port != 0
    except ValueError:
        return False
    return bool(reachable) and not re.search(r"[@?#\s]|/chat/completions/?$", text)
