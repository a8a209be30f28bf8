"""Who shares a wave, and what a failure costs."""

import threading
import weakref

import pytest

from sieve_jax.service.waves import Waves


@pytest.fixture
def held():
    """Waves of 3 that invert numbers, and those played so far. The first lasts until `go_on`."""
    played, began, go_on = [], threading.Event(), threading.Event()

    def invert(numbers):
        began.set()
        go_on.wait()
        played.append(numbers)
        return [1 / number for number in numbers]

    waves = Waves(invert, 3)
    waves.submit(1)
    began.wait()
    return waves, played, go_on


def test_those_that_wait_together_are_judged_together_unless_cancelled(held):
    waves, played, go_on = held
    futures = [waves.submit(number) for number in (2, 4, 5, 8, 10)]
    futures.pop().cancel()
    go_on.set()
    assert [future.result() for future in futures] == [0.5, 0.25, 0.2, 0.125]
    assert played == [[1], [2, 4, 5], [8]]


def test_a_failure_stays_with_the_example_that_caused_it(held):
    waves, _, go_on = held
    before, culprit, after = map(waves.submit, (2, 0, 4))
    go_on.set()
    assert (before.result(), after.result()) == (0.5, 0.25)
    assert isinstance(culprit.exception(), ZeroDivisionError)
    assert waves.submit(5).result() == 0.2


def test_a_failure_holds_nothing_of_its_wave():
    class Cache:
        pass

    def fail(_):
        cache = Cache()
        made.append(weakref.ref(cache))
        raise MemoryError

    def explained(examples):
        try:
            fail(examples)
        except MemoryError:
            raise RuntimeError("Out of memory.") from None

    made = []
    assert isinstance(Waves(explained, 3).submit(1).exception(), RuntimeError)
    assert made[0]() is None
