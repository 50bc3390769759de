"""Explaining a failed ATC run from its log."""

import re
import signal
from collections.abc import Mapping

# ATC has had three formats of error line. Each has the code somewhere in it.
_CODE = re.compile(r"\bE[0-9A-Z][0-9]{4}\b")
_PYTHON = re.compile(r"ModuleNotFoundError|ImportError|No module named|NumPy [12]|np\.float_")
_MOST_LINES = 4

_ADVICE = {
    "E19010 E13010 E16002 EZ9010": "this CANN has no parser for the operator in this opset: try a lower --opset",
    "EZ3002 EZ3003": "no kernel suits this chip and type: install the chip's ops package, or try --precision fp16",
    "E20001 E40021": "a kernel did not compile: try another --precision, or a newer CANN",
    "E20007": "a fusion pass failed: try a newer CANN, or turn it off with --fusion_switch_file in build.sh",
    "E19015 E13015 E19023 E13023": "the segment or its model is too large: split the model over more devices",
    "E10001": "ATC refused a flag: check that this CANN knows the --soc and --precision",
    "E10016 E16001 E16005 E19009 E13009": "specc should not have written such a segment: please report it",
}
_PYTHON_ADVICE = (
    "ATC's own Python lacks a package, or has NumPy 2 where CANN 8 needs NumPy 1. specc keeps its virtual environment"
    " off ATC's PATH: repair the python3 that is left, or export with --no-build and run build.sh where atc works"
)


def diagnose(status: int, log: str, sources: Mapping[str, str]) -> list[str]:
    """What happened, then the source nodes that the log names, its error lines, and advice.

    `sources` describes each of the segment's nodes, by its name there.
    """
    lines = [line for raw in log.splitlines() if (line := "".join(filter(str.isprintable, raw)).strip()[:300])]
    errors = list(dict.fromkeys(line for line in lines if _CODE.search(line) or _PYTHON.search(line)))
    codes = list(dict.fromkeys(code for line in errors for code in _CODE.findall(line)))
    advice = [text for known, text in _ADVICE.items() if set(known.split()) & set(codes)]
    if _PYTHON.search(log):
        advice = [_PYTHON_ADVICE]
    if status in (-signal.SIGKILL, 128 + signal.SIGKILL):
        advice.append("the host probably ran out of memory: use --jobs 1, and set TE_PARALLEL_COMPILER=1")
    named = [f"at {source}" for name, source in sources.items() if re.search(rf"(?<![A-Za-z0-9]){name}", log)]
    return [_outcome(status, codes), *named[:_MOST_LINES], *(errors[:_MOST_LINES] or lines[-_MOST_LINES:]), *advice]


def _outcome(status: int, codes: list[str]) -> str:
    number = -status if status < 0 else status - 128  # atc is a shell script, which reports a signal so
    if number in set(signal.Signals):
        return f"crashed with {signal.Signals(number).name}"
    if status == 0:
        return "reported success, but wrote no model"
    return f"failed with {', '.join(codes[:_MOST_LINES])}" if codes else f"failed with status {status}"
