"""Headless Chromium, driven over its debugging pipe."""

import base64
import json
import os
import select
import subprocess
import time

_FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
    " --disable-component-update --disable-sync --remote-debugging-pipe"
)
_PATIENCE = 60


class Browser:
    def __init__(self, program, profile):
        # Chromium reads commands from descriptor 3 and answers on 4. As root it starts only without its sandbox.
        flags = [*_FLAGS.split(), f"--user-data-dir={profile}", *["--no-sandbox"] * (os.geteuid() == 0)]
        command = ["sh", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >/dev/null 2>&1', "sh", program, *flags]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
        self.unread, self.events, self.calls, self.session = b"", [], 0, {}
        target = self.call("Target.createTarget", url="about:blank")["targetId"]
        self.session = self.call("Target.attachToTarget", targetId=target, flatten=True)
        for domain in ("Page", "Runtime", "Log", "Network"):
            self.call(f"{domain}.enable")

    def close(self):
        self.process.stdin.close()  # which ends it
        self.process.wait(_PATIENCE)
        self.process.stdout.close()

    def receive(self):
        while b"\0" not in self.unread:
            assert select.select([self.process.stdout], [], [], _PATIENCE)[0], "Chromium does not answer"
            data = self.process.stdout.read(1 << 20)
            assert data, "Chromium has ended"
            self.unread += data
        message, _, self.unread = self.unread.partition(b"\0")
        self.events.append(json.loads(message))
        return self.events[-1]

    def call(self, method, **params):
        self.calls += 1
        message = {"id": self.calls, "method": method, "params": params} | self.session
        self.process.stdin.write(json.dumps(message).encode() + b"\0")
        while (answer := self.receive()).get("id") != self.calls:
            pass
        assert "error" not in answer, answer
        return answer["result"]

    def seen(self, method):
        return [event["params"] for event in self.events if event.get("method") == method]

    def open(self, path, width=1280, height=800, address=""):
        self.call("Page.navigate", url="about:blank")  # or a new address would not load the page again
        self.evaluate("0")
        self.call("Emulation.setDeviceMetricsOverride", width=width, height=height, deviceScaleFactor=1, mobile=False)
        self.events.clear()
        self.call("Page.navigate", url=path.as_uri() + address)
        self.wait('location.protocol === "file:" && document.readyState === "complete"')

    def wait(self, condition):
        end = time.monotonic() + _PATIENCE
        while not self.evaluate(condition):
            assert time.monotonic() < end, condition

    def press(self, key):
        code, text = {"Tab": (9, ""), "Enter": (13, "\r")}.get(key, (0, ""))
        self.call("Input.dispatchKeyEvent", type="keyDown", key=key, windowsVirtualKeyCode=code, text=text)
        self.call("Input.dispatchKeyEvent", type="keyUp", key=key, windowsVirtualKeyCode=code)

    def go(self, steps):
        """Moves through the history, as Back and Forward do, and waits until the page has followed."""
        self.evaluate(f"""{{
            window.hasMoved = false;
            addEventListener("popstate", () => (window.hasMoved = true), {{once: true}});
            history.go({steps});
        }}""")
        self.wait('window.hasMoved || location.protocol !== "file:"')
        assert self.evaluate("location.protocol") == "file:", "Back left the page"

    def complaints(self):
        """Exceptions, dialogs, and what the security policy blocked."""
        self.evaluate("0")
        return (
            self.seen("Runtime.exceptionThrown")
            + self.seen("Log.entryAdded")
            + self.seen("Page.javascriptDialogOpening")
        )

    def evaluate(self, expression):
        answer = self.call("Runtime.evaluate", expression=expression, returnByValue=True)
        assert "exceptionDetails" not in answer, answer
        return answer["result"].get("value")

    def each(self, selector, attribute="textContent"):
        return self.evaluate(f"[...document.querySelectorAll({json.dumps(selector)})].map((it) => it.{attribute})")

    def click(self, selector, text=""):
        """With the mouse, on the first match that holds the text."""
        x, y = self.evaluate(f"""{{
            const all = [...document.querySelectorAll({json.dumps(selector)})];
            const found = all.find((it) => it.textContent.includes({json.dumps(text)}));
            found.scrollIntoView({{block: "center"}});
            const box = found.getBoundingClientRect();
            [box.x + box.width / 2, box.y + box.height / 2];
        }}""")
        for kind in ("mousePressed", "mouseReleased"):
            self.call("Input.dispatchMouseEvent", type=kind, x=x, y=y, button="left", clickCount=1)

    def search(self, text):
        self.evaluate("document.getElementById('search').select()")
        self.call("Input.insertText", text=text)

    def screenshot(self, path):
        path.write_bytes(base64.b64decode(self.call("Page.captureScreenshot")["data"]))
