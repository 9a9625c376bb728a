"""Drives one tab of Chromium by its DevTools protocol, so that a page runs under its own policy."""

import base64
import itertools
import json
import os
import subprocess
from contextlib import contextmanager

from bench.launch import until

FLAGS = "--headless --no-sandbox --disable-gpu --disable-background-networking --no-first-run"


class Tab:
    def __init__(self, process):
        self._process, self._ids, self._unread, self._session = process, itertools.count(), b"", {}
        self.events = []
        target = self.call("Target.createTarget", url="about:blank")
        self._session = self.call("Target.attachToTarget", **target, flatten=True)
        for domain in "Runtime", "Log", "Network":
            self.call(f"{domain}.enable")

    def _receive(self):
        while b"\0" not in self._unread:
            more = os.read(self._process.stdout.fileno(), 1 << 20)
            assert more, "Chromium has ended"
            self._unread += more
        message, _, self._unread = self._unread.partition(b"\0")
        return json.loads(message)

    def call(self, method, **params):
        request = {"id": next(self._ids), "method": method, "params": params} | self._session
        self._process.stdin.write(json.dumps(request).encode() + b"\0")
        self._process.stdin.flush()
        while (message := self._receive()).get("id") != request["id"]:
            self.events.append(message)
        assert "error" not in message, message
        return message["result"]

    def seen(self, method):
        return [event["params"] for event in self.events if event.get("method") == method]

    def evaluate(self, expression):
        reply = self.call("Runtime.evaluate", expression=expression, returnByValue=True)
        assert "exceptionDetails" not in reply, reply
        return reply["result"].get("value")

    def text(self):
        return self.evaluate("document.body?.innerText ?? ''")

    def wait_for(self, text):
        until(lambda: text in self.text())

    def open(self, url):
        self.call("Page.navigate", url=url)

    def enter(self, text):
        """Types a line into whatever has the focus."""
        self.call("Input.insertText", text=text)
        self.call("Input.dispatchKeyEvent", type="keyDown", windowsVirtualKeyCode=13, text="\r")

    def emulate(self, width, scheme, height=800):
        screen = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        self.call("Emulation.setDeviceMetricsOverride", **screen)
        features = [{"name": "prefers-color-scheme", "value": scheme}]
        self.call("Emulation.setEmulatedMedia", features=features)

    def screenshot(self):
        return base64.b64decode(self.call("Page.captureScreenshot")["data"])


@contextmanager
def chromium(profile):
    """It takes commands on descriptor 3, and answers on 4."""
    script = f'exec chromium {FLAGS} --remote-debugging-pipe --user-data-dir="$0" 3<&0 4>&1 >&2'
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(["sh", "-c", script, profile], **pipes) as process:
        try:
            yield Tab(process)
        finally:
            process.terminate()
