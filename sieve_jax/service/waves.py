"""One thread holds the models, and judges together the examples that are waiting together."""

import contextlib
import queue
import threading
import traceback
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Generic, TypeVar

Asked = TypeVar("Asked")
Answer = TypeVar("Answer")
# A wave starts once nothing has joined it for this long. Without that, the first of several
# requests that were sent at once would leave alone, and the rest would wait for all of its turns.
_QUIET_SECONDS = 0.05


class Waves(Generic[Asked, Answer]):
    """`judge` gets up to `size` examples at a time, and answers each."""

    def __init__(self, judge: Callable[[Sequence[Asked]], Sequence[Answer]], size: int) -> None:
        self.played = self.judged = 0
        self._judge, self._size = judge, size
        self._waiting = queue.SimpleQueue[tuple[Asked, Future[Answer]]]()
        threading.Thread(target=self._work, name="judge", daemon=True).start()

    def submit(self, example: Asked) -> Future[Answer]:
        """One that is cancelled before its wave starts takes no part in it."""
        self._waiting.put((example, future := Future[Answer]()))
        return future

    def _work(self) -> None:
        while True:
            if wave := [each for each in self._gather() if each[1].set_running_or_notify_cancel()]:
                self._play(wave)

    def _gather(self) -> list[tuple[Asked, Future[Answer]]]:
        wave = [self._waiting.get()]
        with contextlib.suppress(queue.Empty):
            while len(wave) < self._size:
                wave.append(self._waiting.get(timeout=_QUIET_SECONDS))
        return wave

    def _play(self, wave: Sequence[tuple[Asked, Future[Answer]]]) -> None:
        try:
            answers = self._judge([example for example, _ in wave])
        except Exception as error:
            for cause in filter(None, (error, error.__context__)):
                traceback.clear_frames(cause.__traceback__)  # They hold the wave's device memory.
            if len(wave) == 1:
                return wave[0][1].set_exception(error)
        else:
            self.played, self.judged = self.played + 1, self.judged + len(wave)
            for (_, future), answer in zip(wave, answers, strict=True):
                future.set_result(answer)
            return
        for each in wave:  # Each is tried alone, so that none fails for its neighbours.
            self._play([each])
