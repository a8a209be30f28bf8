"""What a command's process prints besides its own messages."""

import subprocess
import sys

LATE_CALLBACKS = """
import asyncio, weakref
from sieve_jax.cli.startup import start

start()
loop = asyncio.new_event_loop()
loop.close()
for callback in (lambda _: loop.call_soon_threadsafe(print), lambda _: 1 / 0):
    array = set()
    watch = weakref.ref(array, callback)
    del array
"""


def test_a_read_that_ends_after_its_loop_is_silent_and_other_late_errors_are_not():
    done = subprocess.run([sys.executable, "-c", LATE_CALLBACKS], capture_output=True, text=True)
    assert done.stderr.count("Traceback") == 1 and "ZeroDivisionError" in done.stderr
