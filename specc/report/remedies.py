"""Remedies as the terminal and the page show them. `specc.api.remedies` finds them."""

from typing import NamedTuple

from specc.report.text import Json, bytes_text, counted, seconds_text


class Remedy(NamedTuple):
    """Flags for `specc compile` or `specc run`, and what the cost model predicts of a call with them."""

    command: str
    flags: str  # quoted for a shell
    seconds: float
    memory_bytes: int | None  # on the fullest rank; microbatches are not priced for it
    devices: int


class Remedies(NamedTuple):
    """The remedies that were found, and how many plans were priced to find them."""

    found: list[Remedy]
    plans_priced: int | None  # `None` where the source model was not given

    def as_dict(self) -> Json:
        return {"remedies": [remedy._asdict() for remedy in self.found], "plans_priced": self.plans_priced}


def gain_text(remedy: Json, whole: Json) -> str:
    """Returns the remedy's time, with its change from that of the plan, and the memory and devices that it takes."""
    parts = [f"{seconds_text(remedy['seconds'])} a call ({remedy['seconds'] / whole['seconds'] - 1:+.0%})"]
    if remedy["memory_bytes"] is not None:
        parts.append(f"{bytes_text(remedy['memory_bytes'])} a rank")
    if remedy["devices"] != whole["devices"]:
        parts.append(f"on {counted(remedy['devices'], 'device')}")
    return ", ".join(parts)


def remedies_note(whole: Json) -> str:
    """Returns a sentence on how to use the remedies, or on why there are none."""
    if whole["plans_priced"] is None:
        return "No other plan was priced. For that, give specc explain the source model with --model."
    if not any(remedy["command"] == "compile" for remedy in whole["remedies"]):
        return f"Of {counted(whole['plans_priced'], 'plan')} priced, none is clearly better than this one."
    return "Flags for compile replace all that you gave for the plan, apart from --soc and --hardware."


def remedy_lines(whole: Json) -> list[str]:
    lines = [f"  {gain_text(it, whole)}: {it['command']} with {it['flags']}" for it in whole["remedies"]]
    return [*lines, f"  {remedies_note(whole)}"]
