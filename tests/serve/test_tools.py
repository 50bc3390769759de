"""Reading tool calls from text, and the grammar of calls for a tokenizer that has no tokens for their tags."""

import json
from contextlib import closing

import numpy as np
import pytest

from specc.generate.chat import ChatTemplate
from specc.generate.text import Text
from specc.serve.grammar import Grammars
from specc.serve.openai.tools import CallReader, Tool, calls_grammar, writes_calls
from specc.source.text_files import files_in
from tests.serve.servers import TEMPLATE, WORDS, save_scripted

CALL = '<tool_call>\n{"name": "f", "arguments": {}}\n</tool_call>'


@pytest.mark.parametrize(
    ("text", "content", "count"),
    [
        (f"So: {CALL}\n{CALL}\n", "So:", 2),
        (f"{CALL} and more ", " and more", 1),
        (CALL.removesuffix("</tool_call>"), "", 1),
        (f"<tool_call>{{no}}</tool_call>{CALL}", "<tool_call>{no}</tool_call>", 1),
        ('<tool_call>{"name": ["f"]}</tool_call>', None, 0),
        ("a < b <tool ", None, 0),
        (CALL[:30], None, 0),
    ],
)
def test_text_is_parted_alike_in_any_pieces(text, content, count):
    for size in (1, 5, len(text)):
        reader = CallReader(["f"])
        parts = [reader.add(text[at : at + size], at + size >= len(text)) for at in range(0, len(text), size)]
        assert "".join(part for part, _ in parts) == (text if content is None else content)
        assert [call["index"] for _, calls in parts for call in calls] == list(range(count))


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (TEMPLATE, True),
        ("Call with <tool_call>.", True),
        (TEMPLATE.replace("{{ call.function | tojson }}", "<function={{ call.function.name }}>"), False),
        ("{{ tools }}", False),
    ],
)
def test_a_template_tells_whether_its_model_writes_such_calls(source, expected):
    with closing(ChatTemplate(source, {}, "")) as template:
        assert writes_calls(template) == expected


def test_free_text_may_surround_calls_whose_tags_are_spelt(tmp_path):
    file = save_scripted(tmp_path).with_name("tokenizer.json")
    fields = json.loads(file.read_text())
    file.write_text(json.dumps(fields | {"added_tokens": fields["added_tokens"][:1]}))
    text, end = Text(files_in(tmp_path), ""), WORDS.index("</s>")
    grammar = calls_grammar(text, [Tool(type="function", function={"name": "f"})], False, False, "")

    def allowed(answer):
        rules = Grammars(text, len(WORDS)).rules(grammar, [end])
        return np.flatnonzero(rules(np.zeros(len(WORDS)), list(answer.encode())) == 0).tolist()

    assert allowed('Well <tool_call>\n{"name": "') == [ord("f")]
    assert end in allowed(f"Well {CALL} so") and end not in allowed(CALL[:-1])
