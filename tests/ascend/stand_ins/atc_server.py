"""Runs the stand-in atc in forks of one process, since importing onnx takes far longer than a build does."""

import marshal
import os
import socket
import socketserver
import subprocess
import sys
import traceback
from contextlib import contextmanager
from pathlib import Path

import onnx

from tests.ascend.stand_ins import atc


@contextmanager
def serving(address):
    """The server ends when its input closes, so it never outlives the tests."""
    line = [sys.executable, "-m", __name__, address]
    with subprocess.Popen(line, cwd=Path(__file__).parents[3], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
        assert server.stdout.readline() == b"ready\n"
        yield


class Call(socketserver.StreamRequestHandler):
    def handle(self):
        _, outputs, _, _ = socket.recv_fds(self.request, 1, 2)
        for number, output in enumerate(outputs, 1):
            os.dup2(output, number)
        sys.argv[1:], folder, environment = marshal.load(self.rfile)
        os.chdir(folder)
        os.environ.clear()
        os.environ.update(environment)
        status = status_of_atc()
        sys.stdout.flush()
        self.wfile.write(bytes([status]))


def status_of_atc():
    try:
        atc.main()
    except SystemExit as ended:
        return ended.code
    except Exception:
        traceback.print_exc()
        return 1
    return 0


class Server(socketserver.ForkingMixIn, socketserver.UnixStreamServer):
    def service_actions(self):
        super().service_actions()
        if sys.stdin.buffer.raw.read(1) == b"":
            sys.exit()


if __name__ == "__main__":
    onnx.defs.has("Add")  # onnx registers its operators at their first use, which no fork should repeat
    os.set_blocking(sys.stdin.fileno(), False)
    with Server(sys.argv[1], Call) as server:
        print("ready", flush=True)
        server.serve_forever(poll_interval=0.1)
