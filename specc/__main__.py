"""The process of the `specc` command, and of `python -m specc`."""

import gc
import sys

from specc.cli import main


def run() -> int:
    status = main()
    gc.freeze()  # on its way out, Python would otherwise search every imported module for cycles
    return status


if __name__ == "__main__":
    sys.exit(run())
