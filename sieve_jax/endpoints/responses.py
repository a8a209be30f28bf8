"""Reads what an endpoint sent back: a reply, or the kind of its fault."""

import email.utils
import json
import math
import re
import time
from collections.abc import Iterable, Mapping
from typing import Any

from sieve_jax.endpoints.journal import Call

__all__: list[str] = []

# OpenAI's and Moonshot's codes. Both send an empty account as a 429, which no wait will mend.
_NO_CREDIT = re.compile(
    "insufficient_quota|exceeded_current_quota|credit_balance|(spend|usage)_limit|billing"
)
_FILTERED = re.compile("content_filter|content_policy|invalid_prompt")
_THOUGHTS = re.compile(r"\A\s*<think>.*?</think>", re.DOTALL)


def read_completion(body: str) -> Call | None:
    """The reply in a successful response, or None if that is no chat completion."""
    try:
        completion = json.loads(body)
        choice, usage = completion["choices"][0], completion.get("usage") or {}
        message, reason = choice.get("message") or {}, choice.get("finish_reason")
        content = message.get("content") or ""
        if isinstance(content, list):
            content = "".join(part["text"] for part in content if part["type"] == "text")
        # JSON can spell half of a surrogate pair, which no file can hold.
        text = _THOUGHTS.sub("", content).strip().encode(errors="replace").decode()
        tokens = int(usage.get("prompt_tokens") or 0), int(usage.get("completion_tokens") or 0)
    except (ValueError, LookupError, TypeError, AttributeError):
        return None
    if reason == "error":  # How gateways end a reply that their provider broke off.
        return None
    if reason == "content_filter" or message.get("refusal"):
        return Call(text, "content_filter", *tokens)
    return Call(text, "cut_off" if reason == "length" else "stop", *tokens)


def fault_of(status: int, error: Any) -> str:
    """The kind of an HTTP error. `error` is its body's `error` object, or whatever it held."""
    details = error if isinstance(error, Mapping) else {}
    codes = f"{details.get('code')} {details.get('type')}"
    if _FILTERED.search(codes):
        return "content_filter"
    if status == 402 or _NO_CREDIT.search(codes):
        return "no_credit"
    if status in (408, 409) or status >= 500:
        return "server_error"
    named = {401: "bad_key", 403: "forbidden", 404: "not_found", 405: "not_found"}
    return (named | {429: "rate_limit"}).get(status, "bad_request")


def blamed_parameter(error: Any, sent: Iterable[str]) -> str | None:
    """Which of the parameters `sent` a bad request's error is about. Only OpenAI has a field for it."""
    names = list(sent)
    if isinstance(error, Mapping) and error.get("param") in names:
        return error["param"]
    places = {name: place for name in names if (place := str(error).find(name)) >= 0}
    return min(places, key=places.__getitem__, default=None)


def retry_after(headers: Mapping[str, str]) -> float:
    """The seconds that a server asks to be left alone for; 0 if it does not say."""
    for header, unit in (("retry-after-ms", 1e-3), ("retry-after", 1.0)):
        try:
            seconds = float(headers[header]) * unit
        except (KeyError, ValueError):
            continue
        return max(0.0, seconds) if math.isfinite(seconds) else 0.0
    date = email.utils.parsedate_tz(headers.get("retry-after", ""))
    return max(0.0, email.utils.mktime_tz(date) - time.time()) if date else 0.0
