"""Headless Chromium, driven through its debugging pipe."""

import contextlib
import itertools
import json
import os
import shutil
import subprocess
import time

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
_FLAGS = """--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking
--disable-component-update --disable-sync --no-proxy-server --remote-debugging-pipe"""


@contextlib.contextmanager
def browser(profile):
    flags = [*_FLAGS.split(), f"--user-data-dir={profile}"]
    flags += ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    flags += ["--no-sandbox"] if os.geteuid() == 0 else []
    # Chromium takes commands on descriptor 3, and answers on 4.
    command = ["sh", "-c", 'exec "$@" 3<&0 4>&1 >/dev/null 2>&1', "sh", CHROMIUM, *flags]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        tab = Tab(process)
        try:
            yield tab
        finally:
            tab.send("Browser.close")


class Tab:
    def __init__(self, process):
        self._process, self._numbers, self._session = process, itertools.count(), {}
        self.events, self._unread = [], b""
        target = self.call("Target.createTarget", url="about:blank")
        self._session = self.call("Target.attachToTarget", flatten=True, **target)
        for domain in ("Page", "Network", "Log", "Runtime"):
            self.call(f"{domain}.enable")

    def open(self, path, width, height=800):
        size = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": width < 600}
        self.call("Emulation.setDeviceMetricsOverride", **size)
        self.events.clear()
        self.call("Page.navigate", url=path if isinstance(path, str) else path.as_uri())
        while not self.seen("Page.loadEventFired"):
            self._receive()

    def value(self, expression):
        answer = self.call("Runtime.evaluate", expression=expression, returnByValue=True)
        return answer["result"]["value"]

    def until(self, expression, seconds=30):
        """Its value, once that is true."""
        for _ in range(20 * seconds):
            attempt = (
                f"(() => {{ try {{ return ({expression}) || null }} catch {{ return null }} }})()"
            )
            if (found := self.value(attempt)) is not None:
                return found
            time.sleep(0.05)
        raise AssertionError(f"Never true: {expression}\n{self.value('document.body.innerText')}")

    def click(self, element):
        """With the mouse, on the element that the expression gives."""
        self.until(f"{element}.scrollIntoView({{block: 'center'}}), {element}.offsetHeight")
        box = self.value(f"{element}.getBoundingClientRect().toJSON()")
        at = {"x": box["x"] + box["width"] / 2, "y": box["y"] + box["height"] / 2}
        for kind in ("mousePressed", "mouseReleased"):
            self.call("Input.dispatchMouseEvent", type=kind, button="left", clickCount=1, **at)

    def type(self, selector, text):
        self.click(element := f"document.querySelector('{selector}')")
        self.until(f"!{element}.select()")
        self.call("Input.insertText", text=text)

    def upload(self, selector, path):
        self.until(element := f"document.querySelector('{selector}')")
        found = self.call("Runtime.evaluate", expression=element)["result"]
        self.call("DOM.setFileInputFiles", files=[str(path)], objectId=found["objectId"])

    def seen(self, *methods):
        return [event["params"] for event in self.events if event.get("method") in methods]

    def call(self, method, **params):
        number = self.send(method, **params)
        while (message := self._receive()).get("id") != number:
            pass
        return message["result"]

    def send(self, method, **params):
        message = {"id": next(self._numbers), "method": method, "params": params, **self._session}
        self._process.stdin.write(json.dumps(message).encode() + b"\0")
        self._process.stdin.flush()
        return message["id"]

    def _receive(self):
        while b"\0" not in self._unread:
            chunk = self._process.stdout.read1()
            assert chunk, "Chromium has ended."
            self._unread += chunk
        message, _, self._unread = self._unread.partition(b"\0")
        self.events.append(json.loads(message))
        return self.events[-1]
