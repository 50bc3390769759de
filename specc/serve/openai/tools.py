"""Tool calls in the form `<tool_call>{"name": ..., "arguments": ...}</tool_call>`: their grammar, and reading them."""

import json
import secrets
from collections.abc import Collection, Sequence
from functools import cache
from typing import Annotated, Any, Literal

from pydantic import Field

from specc.errors import SpeccError
from specc.generate.chat import ChatTemplate, Messages
from specc.generate.completion import open_start
from specc.generate.text import Text
from specc.generate.tokenizer import Tokenizer
from specc.serve.grammar import json_rule
from specc.serve.service import Fields

OPEN, CLOSE = "<tool_call>", "</tool_call>"
_NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}


class FunctionName(Fields):
    name: Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:-]{1,128}$")]


class _Function(FunctionName):
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(Fields):
    type: Literal["function"]
    function: _Function


class NamedChoice(Fields):
    type: Literal["function"]
    function: FunctionName


def calls_grammar(text: Text, tools: Sequence[Tool], is_required: bool, is_single: bool, answer: str) -> str:
    """Returns the grammar of an answer with calls of these tools, in llguidance's Lark.

    Unless a call `is_required`, the answer may instead follow the rule `answer`. With none, text may lie around calls.
    """
    opening, closing = _tag(text, OPEN), _tag(text, CLOSE)
    rules = {"rest": f'"\\n" ({" | ".join(f"call{index}" for index in range(len(tools)))}) "\\n" {closing}'}
    for index, tool in enumerate(tools):
        start = json.dumps(f'{{"name": "{tool.function.name}", "arguments": ')
        rules[f"call{index}"] = f'{start} arguments{index} "}}"'
        rules[f"arguments{index}"] = json_rule({"type": "object"} | (tool.function.parameters or _NO_PARAMETERS))
    if is_required or answer:
        calls = f"{opening} rest" if is_single else f'{opening} rest ("\\n" {opening} rest)*'
        rules |= {"start": calls} if is_required else {"start": f"answer | {calls}", "answer": answer}
    elif opening.startswith("<["):  # the text is of any tokens but that one
        other = opening.replace("[", "[^")
        rules["start"] = f"{other}* ({opening} rest)?" if is_single else f"{other}* ({opening} rest {other}*)*"
    else:
        rules |= {"start": "TEXT | head rest" if is_single else "(head rest)* TEXT", "head[lazy]": f"TEXT {opening}"}
        rules["TEXT"] = r"/(.|\n)*/"
    return "\n".join(f"{name}: {rule}" for name, rule in rules.items())


@cache
def writes_calls(template: ChatTemplate) -> bool:
    """Tells whether a model that has this template writes its calls in the form that `CallReader` reads."""
    call = {"id": "0" * 9, "type": "function", "function": {"name": "trial_function", "arguments": {"key": 1}}}
    chat: Messages = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "", "tool_calls": [call]}]
    try:
        written = template.render(chat)
    except SpeccError:
        written = ""
    if "trial_function" not in written:  # it has no word on earlier calls, so only its instructions can tell
        return OPEN in template.source
    return bool(CallReader(["trial_function"]).add(written, is_last=True)[1])


class CallReader:
    """Parts an answer into content and calls as its text comes. What is no whole call of a known tool is content."""

    def __init__(self, names: Collection[str]) -> None:
        self._names, self._held, self.count = names, "", 0

    def add(self, piece: str, is_last: bool) -> tuple[str, list[dict[str, Any]]]:
        """Returns the content and the calls that this piece settles. Spaces before a call or the end are dropped."""
        content, calls, text = "", [], self._held + piece
        while (start := text.find(OPEN)) >= 0:
            if found := self._call_at(text, start + len(OPEN), is_last):
                content, text = content + text[:start].rstrip(), text[found[1] :]
                calls.append(found[0])
            elif is_last:
                content, text = content + text[: start + len(OPEN)], text[start + len(OPEN) :]
            else:
                break
        if is_last:
            settled = len(text.rstrip() if self.count else text)
        else:
            settled = len(text[: start if start >= 0 else open_start(text, [OPEN])].rstrip())
        self._held = text[settled:]
        return content + text[:settled], calls

    def _call_at(self, text: str, start: int, is_last: bool) -> tuple[dict[str, Any], int] | None:
        """Returns the call whose JSON starts there, and where it ends. The answer's end also closes a call."""
        if not is_last and CLOSE not in text:
            return None
        try:
            fields, end = json.JSONDecoder().raw_decode(text, _skip_space(text, start))
        except (ValueError, RecursionError):
            return None
        end = _skip_space(text, end)
        if not (text.startswith(CLOSE, end) or (is_last and end == len(text))) or not isinstance(fields, dict):
            return None
        name, arguments = fields.get("name"), fields.get("arguments", {})
        if not isinstance(name, str) or name not in self._names or not isinstance(arguments, dict):
            return None
        function = {"name": name, "arguments": json.dumps(arguments)}
        call = {"index": self.count, "id": f"call_{secrets.token_hex(12)}", "type": "function", "function": function}
        self.count += 1
        return call, end + len(CLOSE)


def _tag(text: Text, word: str) -> str:
    """Returns a tag as the grammar names it: by its id if it is a token, and else as text."""
    tokenizer = text.tokenizer
    return f"<[{tokenizer.id_of(word)}]>" if isinstance(tokenizer, Tokenizer) and tokenizer.has(word) else f'"{word}"'


def _skip_space(text: str, start: int) -> int:
    return len(text) - len(text[start:].lstrip())
