"""Gets one question answered: waits out what passes, and leaves out what the model rejects."""

import collections
import dataclasses
import os
import random
import threading
import time
import urllib.parse
from collections.abc import Mapping
from typing import Any

from absl import logging
from ml_collections import ConfigDict

from sieve_jax.endpoints import responses
from sieve_jax.endpoints.journal import Call
from sieve_jax.endpoints.questions import Question
from sieve_jax.errors import UserError

__all__: list[str] = []

_FIRST_WAIT, _LONGEST_WAIT = 1.0, 60.0  # Seconds between retries, doubling.
_LONGEST_RETRY_AFTER = 900.0
_LEAST_SECRET = 8  # A shorter key is a placeholder, like EMPTY, and may occur in any text.
_OPTIONAL = ("temperature", "top_p", "reasoning_effort", "max_completion_tokens")
# The faults that every other call would meet too.
_ADVICE = {
    "bad_key": "Check the key in ${key_variable} (config.{role}.key_variable).",
    "forbidden": "Check that the key in ${key_variable} has credit, and may use {model}.",
    "no_credit": "The account's quota or credit is used up.",
    "not_found": "Check config.{role}.model ({model}), and base_url, which usually ends in /v1.",
    "no_connection": "Check config.{role}.base_url, and that the server is up.",
}


@dataclasses.dataclass
class Fault(Exception):
    """A request that got no reply."""

    kind: str
    detail: str
    wait: float = 0.0  # What the server asked for.
    parameter: str | None = None  # The one that it blames.

    def __str__(self) -> str:
        return f"{self.kind.replace('_', ' ')} ({self.detail})"


def read_key(role: str, settings: ConfigDict) -> str:
    """The endpoint's key. A server on this machine may do without."""
    if not settings.base_url or not settings.model:
        raise UserError(f"An endpoint needs config.{role}.base_url and config.{role}.model.")
    name = settings.key_variable
    key = os.environ.get(name, "").strip() if name else ""
    nearby = urllib.parse.urlsplit(settings.base_url).hostname in ("localhost", "127.0.0.1", "::1")
    if name and not key and not nearby:
        raise UserError(
            f"The {role}, {settings.model} at {settings.base_url}, needs its key in the environment "
            f"variable {name}. For a server without keys, pass --config.{role}.key_variable= ; to "
            f"do without an endpoint, --config.{role}.kind=local and --config.{role}.model=NAME."
        )
    # The HTTP library's own complaint about such a header would print it.
    if not (key.isascii() and key.isprintable()):
        raise UserError(f"The key in ${name} holds a line break or a character outside ASCII.")
    return key


class Connection:
    """Shared by the threads that call one endpoint. Once `closing` is set, it sends nothing."""

    def __init__(self, role: str, settings: ConfigDict, closing: threading.Event) -> None:
        import openai  # Slow to import, and most runs call no endpoint.

        self.retried = collections.Counter[str]()
        self._role, self._settings, self._closing = role, settings, closing
        self._key = read_key(role, settings)
        # The client's own retries would repeat an exhausted quota, and cannot be interrupted.
        self._client = openai.OpenAI(
            base_url=settings.base_url,
            api_key=self._key or "none",  # Given nothing, it would send OPENAI_API_KEY.
            timeout=settings.timeout,
            max_retries=0,
        )
        self._lock = threading.Lock()
        self._rejected: frozenset[str] = frozenset()
        self._replies, self._quiet_until = 0, 0.0

    def close(self) -> None:
        self._client.close()

    def call(self, question: Question) -> Call:
        """Raises a `Fault` if this question gets no reply, and a `UserError` if none would."""
        rejected, failures, earlier = self._rejected, 0, ""
        while True:
            replies = self._replies
            try:
                call = self._request(self._body(question, rejected))
            except Fault as fault:
                if fault.parameter:
                    rejected, earlier = rejected | {fault.parameter}, f"{earlier}{fault.detail}; "
                    continue
                # While other calls get through, a rate limit only means waiting one's turn.
                failures += fault.kind != "rate_limit" or replies == self._replies
                self._wait_or_raise(
                    dataclasses.replace(fault, detail=earlier + fault.detail), failures
                )
            else:
                return self._accept(call, rejected)

    def _body(self, question: Question, rejected: frozenset[str]) -> dict[str, Any]:
        settings = self._settings
        limit = "max_tokens" if "max_completion_tokens" in rejected else "max_completion_tokens"
        optional = {
            "temperature": question.temperature,
            "top_p": question.top_p if question.top_p < 1 else None,
            "reasoning_effort": settings.reasoning_effort or None,
            limit: settings.reply_tokens or None,
        }
        sent = {k: v for k, v in optional.items() if v is not None and k not in rejected}
        return {"model": settings.model, "messages": question.messages(), **sent}

    def _request(self, body: Mapping[str, Any]) -> Call:
        import openai

        while not self._closing.is_set() and (left := self._quiet_until - time.monotonic()) > 0:
            self._closing.wait(left)
        if self._closing.is_set():
            raise Fault("closed", "the run is stopping")
        try:
            text = self._client.post("/chat/completions", body=body, cast_to=str)
        except openai.APITimeoutError:
            raise Fault("timeout", f"no reply in {self._settings.timeout:g} s") from None
        except openai.APIConnectionError as error:
            raise Fault("no_connection", self._quote(error.__cause__ or error)) from None
        except openai.APIStatusError as error:
            kind = responses.fault_of(error.status_code, error.body)
            if kind == "content_filter":
                return Call("", kind)
            said = error.body.get("message") if isinstance(error.body, dict) else None
            sent = [name for name in _OPTIONAL if name in body and kind == "bad_request"]
            raise Fault(
                kind,
                f"HTTP {error.status_code}: {self._quote(said or error.body)}",
                responses.retry_after(error.response.headers),
                responses.blamed_parameter(error.body, sent),
            ) from None
        if call := responses.read_completion(text):
            return call
        raise Fault("server_error", f"no chat completion in: {self._quote(text)}")

    def _wait_or_raise(self, fault: Fault, failures: int) -> None:
        retries = self._settings.retries
        if fault.kind == "no_connection" and not self._replies:
            retries = min(retries, 2)  # Likely a wrong address, so say so soon.
        passing = fault.kind in ("rate_limit", "server_error", "timeout", "no_connection")
        where = f"The {self._role}'s endpoint, {self._settings.base_url}, failed: {fault}."
        if passing and fault.wait > _LONGEST_RETRY_AFTER:
            raise UserError(f"{where} It asks for a wait of {fault.wait / 60:.0f} minutes.")
        if not passing or failures > retries:
            if advice := _ADVICE.get(fault.kind):
                raise UserError(f"{where} {advice.format(role=self._role, **self._settings)}")
            raise fault
        with self._lock:
            self.retried[fault.kind] += 1
            if self.retried[fault.kind] == 1:
                logging.warning("%s Retrying; the report counts any more of this kind.", where)
            # A limit is the account's, so every thread keeps to it.
            self._quiet_until = max(self._quiet_until, time.monotonic() + fault.wait)
        backoff = min(_FIRST_WAIT * 2.0 ** (failures - 1), _LONGEST_WAIT)
        self._closing.wait(backoff * random.uniform(0.5, 1))

    def _accept(self, call: Call, rejected: frozenset[str]) -> Call:
        """Only a reply proves that the parameters left out were at fault."""
        left_out = rejected - {"max_completion_tokens"}  # That one was only renamed.
        with self._lock:
            for name in sorted(left_out - self._rejected):
                model = self._settings.model
                logging.warning("%s rejects `%s`, so it runs at its own default.", model, name)
            self._rejected |= rejected
            self._replies += 1
        return dataclasses.replace(
            call,
            text=self._hide_key(call.text),
            reply_tokens=self._settings.reply_tokens,
            left_out=sorted(left_out),
        )

    def _quote(self, said: object) -> str:
        return " ".join(self._hide_key(str(said)).split())[:300]

    def _hide_key(self, text: str) -> str:
        return text.replace(self._key, "[key]") if len(self._key) >= _LEAST_SECRET else text
