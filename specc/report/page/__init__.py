"""A plan as one offline page. `data` says what it shows, and the scripts beside this file draw it."""

import base64
import hashlib
import json
from importlib import resources
from pathlib import Path
from string import Template

from specc.report.text import Json

_SCRIPTS = (
    "common.js",
    "blocks.js",
    "graph.js",
    "search.js",
    "charts.js",
    "tables.js",
    "select.js",
    "address.js",
    "start.js",
)


def page(shown: Json) -> str:
    style, script = _text("page.css"), "\n".join(map(_text, _SCRIPTS))
    # With no "<", no name can end the element that holds the data.
    data = json.dumps(shown, separators=(",", ":")).replace("<", "\\u003c")
    return Template(_text("page.html")).substitute(
        style=style, script=script, data=data, style_hash=_hash(style), script_hash=_hash(script)
    )


def is_page(path: Path) -> bool:
    """An empty file counts too: there is nothing in it to lose."""
    start = _text("page.html").partition("\n")[0].encode()
    with path.open("rb") as file:
        return file.read(len(start)) in (start, b"")


def _text(name: str) -> str:
    return resources.files(__name__).joinpath(name).read_text(encoding="utf-8")


def _hash(text: str) -> str:
    """The page's security policy lets the browser use this text, and run or fetch nothing else."""
    return "sha256-" + base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()
