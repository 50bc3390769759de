"""A small tokenizer of SentencePiece's kind, which spells what it lacks in bytes, and the files around it."""

import json

WORDS = ["<unk>", "<s>", "</s>", "<|turn|>", *"▁xyz.'nt", "▁x", "▁y", *(f"<0x{byte:02X}>" for byte in range(256))]
ID = {word: number for number, word in enumerate(WORDS)}
PLAIN = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)

_SPACE = {"type": "Replace", "pattern": {"String": "▁"}, "content": " "}
_FIRST_SPACE = {"type": "Strip", "content": " ", "start": 1, "stop": 0}
TOKENIZER = {
    "version": "1.0",
    "added_tokens": [{"id": ID[word], "content": word, "special": True, **PLAIN} for word in WORDS[:4]],
    "pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": False},
    "decoder": {"type": "Sequence", "decoders": [_SPACE, {"type": "ByteFallback"}, {"type": "Fuse"}, _FIRST_SPACE]},
    "model": {"type": "BPE", "byte_fallback": True, "vocab": ID, "merges": ["▁ x", "▁ y"]},
}
UNIGRAM = TOKENIZER | {"model": {"type": "Unigram", "unk_id": 0, "vocab": [[word, -1.0] for word in WORDS]}}

# Files beside tokenizer.json, a prompt, and the tokens that transformers makes of it. A number is an added token's id.
ASK = [{"role": "user", "content": "x"}]
NEW = len(WORDS)
CASES = {
    "no tools": ({"chat_template": "{{ 'x' if tools is none and documents is none else 'y' }}"}, {}, ASK, ["▁x"]),
    "named templates": (
        {"chat_template": [{"name": "rag", "template": "z"}, {"name": "default", "template": "y"}]},
        {},
        ASK,
        ["▁y"],
    ),
    "templates by name": ({"chat_template": {"rag": "z", "default": "y"}}, {}, ASK, ["▁y"]),
    "a field of None": (
        {"chat_template": "{% for m in messages %}{{ m.content }}{{ m.thinking }}{% endfor %}"},
        {},
        [*ASK, {"role": "assistant", "content": None, "reasoning": "z"}],
        ["▁x", "z"],
    ),
    "training tags": ({"chat_template": "x{%- generation %}y{% endgeneration -%} z"}, {}, ASK, ["▁x", "y", "z"]),
    "tojson": ({"chat_template": '{{ ("\'" | tojson(false))[1:-1] }}'}, {}, ASK, ["▁", "'"]),
    "named tokens": (
        {
            "chat_template": "{{ bos_token }}{{ turn_token }}",
            "bos_token": {"__type": "AddedToken", "content": "<s>"},
            "extra_special_tokens": {"turn_token": "<|turn|>"},
        },
        {},
        ASK,
        ["<s>", "<|turn|>"],
    ),
    "the older map overrides": (
        {"chat_template": "{{ eos_token }}", "eos_token": "</s>"},
        {"special_tokens_map": {"eos_token": "<|turn|>"}},
        ASK,
        ["<|turn|>"],
    ),
    "the older map is stale": (
        {"chat_template": "{{ eos_token }}", "eos_token": "</s>", "added_tokens_decoder": {}},
        {"special_tokens_map": {"eos_token": "<|turn|>"}},
        ASK,
        ["</s>"],
    ),
    "listed tokens": (
        {"added_tokens_decoder": {NEW + 1: {"content": "<b>", "rstrip": True}, NEW: {"content": "<a>", **PLAIN}}},
        {},
        "<a><b> x",
        [NEW, NEW + 1, "x"],
    ),
    "older added tokens": ({}, {"added_tokens": {"<b>": NEW + 1, "<a>": NEW}}, "<b><a>", [NEW + 1, NEW]),
    "tokens that are only named": (
        {"pad_token": "<pad>", "eos_token": "<end>", "additional_special_tokens": ["<a>"]},
        {},
        "<a><pad><end>",
        [NEW + 2, NEW + 1, NEW],
    ),
    "split special tokens": ({"split_special_tokens": True}, {}, "<s>", ["▁", "<0x3C>", "<0x73>", "<0x3E>"]),
}


def ids(*words):
    return [ID.get(word, word) for word in words]


def spelt(text):
    return [ID[f"<0x{byte:02X}>"] for byte in text.encode()]


def save_files(folder, config, /, **files):
    folder.mkdir(exist_ok=True)
    for name, fields in ({"tokenizer": TOKENIZER, "tokenizer_config": config} | files).items():
        (folder / f"{name}.json").write_text(json.dumps(fields))
    return folder
