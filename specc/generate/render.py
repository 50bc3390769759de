"""The program that renders chat templates. It imports nothing of specc, and so starts quickly.

A template is a stranger's code. jinja2's sandbox keeps it from Python's objects, and the limits of this process keep
it from taking all time or memory. Each line of the input is a request in JSON, and is answered by one line.
"""

import json
import re
import resource
import signal
import sys
from datetime import datetime
from functools import lru_cache
from typing import Any

from jinja2 import Template
from jinja2.sandbox import ImmutableSandboxedEnvironment

_TRAINING_TAGS = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")  # they only mark the answers, for training


def serve(seconds: int, mebibytes: int, characters: int) -> None:
    """Answers until the input ends. A request that computes for more than `seconds` ends the process by SIGPROF."""
    most, ceiling = mebibytes << 20, resource.getrlimit(resource.RLIMIT_DATA)[1]
    resource.setrlimit(resource.RLIMIT_DATA, (most if ceiling < 0 else min(most, ceiling), ceiling))
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
    for line in sys.stdin:
        signal.setitimer(signal.ITIMER_PROF, seconds)
        try:
            source, variables = json.loads(line)
            reply = {"text": _compiled(source).render(variables)}
            if len(reply["text"]) > len(line) + characters:
                reply = {"fault": f"it adds more than {characters:,} characters"}
        except MemoryError:
            reply = {"fault": f"it takes more than {mebibytes} MiB of memory"}
        except Exception as error:  # a template can cause any
            reply = {"fault": str(error)[:200]}
        print(json.dumps(reply), flush=True)


@lru_cache(maxsize=1)
def _compiled(source: str) -> Template:
    """Compiles a template with the options, the filter and the functions that transformers gives it."""
    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    sandbox.filters["tojson"] = _to_json
    source = _TRAINING_TAGS.sub(lambda tag: f"{tag[1]}{'endwith' if tag[2] else 'with'}{tag[3]}", source)
    functions = {"raise_exception": _refuse, "strftime_now": lambda format: datetime.now().strftime(format)}
    return sandbox.from_string(source, functions)


def _to_json(value: Any, ensure_ascii: bool = False, indent: int | None = None, **options: Any) -> str:
    """Replaces jinja2's own filter, which escapes for HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


def _refuse(message: str) -> None:
    raise ValueError(message)


if __name__ == "__main__":
    serve(*map(int, sys.argv[1:]))
