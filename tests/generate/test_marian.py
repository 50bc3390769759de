"""Marian's tokenizer, and what other encoder-decoder models need of theirs."""

import io
import json

import pytest

import specc
from specc.generate.detokenizer import Detokenizer
from specc.generate.text import Text
from specc.source.text_files import files_beside, files_in, with_tokenizer
from tests.generate.pieces import NEW, PLAIN, UNIGRAM, ids, save_files

sentencepiece = pytest.importorskip("sentencepiece")

WORDS = ["</s>", "<unk>", ">>fr<<", "▁", "a", "b", "▁le", "s", "<pad>"]


@pytest.fixture
def folder(tmp_path):
    """The source's pieces are single letters."""
    model = io.BytesIO()
    options = {"model_type": "char", "vocab_size": 7, "minloglevel": 2, "num_threads": 1}
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(["ab c"]), model_writer=model, **options)
    for name in ("source.spm", "target.spm"):
        (tmp_path / name).write_bytes(model.getvalue())
    (tmp_path / "vocab.json").write_text(json.dumps({word: number for number, word in enumerate(WORDS)}))
    return tmp_path


def decoded(text, tokens):
    stream = Detokenizer(text.tokenizer, [])
    return "".join(map(stream.add, tokens)) + stream.finish()


def test_ids_and_text(folder):
    text = Text(files_in(save_files(folder, {})), "")  # the tokenizer.json beside them is not read
    assert (text.can_decode, text.end_tokens) == (True, [0])
    assert text.encode(">>fr<< a  bc") == [2, 3, 4, 3, 5, 1, 0]
    assert text.encode("a</s>b") == [3, 4, 0, 3, 5, 0]
    assert decoded(text, [8, 6, 7, 1, 3, 4, 6, 3, 99, 0]) == "les a le"


def test_the_target_may_have_its_own_vocabulary(folder):
    (folder / "tokenizer_config.json").write_text('{"separate_vocabs": true}')
    with pytest.raises(specc.SpeccError, match=r"also needs target_vocab\.json"):
        Text(files_in(folder), "").encode("a")
    (folder / "target_vocab.json").write_text(json.dumps({"</s>": 0, "<unk>": 1, "▁un": 3, "e": 4}))
    text = Text(files_in(folder), "")
    assert (text.encode("a"), decoded(text, [3, 4, 0])) == ([3, 4, 0], "une")


@pytest.mark.parametrize(
    ("name", "content", "said"),
    [
        ("source.spm", "junk", "no SentencePiece model"),
        ("source.spm", "", "no SentencePiece model"),
        ("vocab.json", "[]", "no vocabulary"),
        ("vocab.json", '{"a": 0}', "lacks the unknown token"),
    ],
)
def test_damaged_files_are_refused(folder, name, content, said):
    (folder / name).write_text(content)
    with pytest.raises(specc.SpeccError, match=said):
        Text(files_in(folder), "").encode("a")


def test_the_vocabulary_is_taken_only_with_the_pieces(folder):
    own = {"source.spm", "target.spm", "vocab.json"}
    (folder / "onnx").mkdir()
    assert set(files_beside(folder / "onnx" / "model.onnx")) == own
    assert set(with_tokenizer({}, folder)) == set(with_tokenizer({}, folder / "source.spm")) == own
    other = {"tokenizer.json", "tokenizer_config.json"}
    assert set(with_tokenizer({}, save_files(folder, {}) / "tokenizer.json")) == other
    (folder / "source.spm").unlink()
    assert set(files_in(folder)) == other


def test_a_normaliser_without_its_table_loads(tmp_path):
    tokenizer = UNIGRAM | {"normalizer": {"type": "Precompiled", "precompiled_charsmap": None}}
    text = Text(files_in(save_files(tmp_path, {}, tokenizer=tokenizer)), "")
    assert text.encode("\N{FULLWIDTH LATIN SMALL LETTER X}") == ids("▁x")


@pytest.mark.parametrize(("marker", "wanted"), [("<|notimestamps|>", "xy"), ("<|other|>", "x<|0.00|>y")])
def test_only_whisper_s_timestamps_add_no_text(tmp_path, marker, wanted):
    added = {
        NEW + index: {"content": word, "special": False, **PLAIN} for index, word in enumerate([marker, "<|0.00|>"])
    }
    text = Text(files_in(save_files(tmp_path, {"added_tokens_decoder": added})), "")
    assert decoded(text, [*ids("x"), NEW + 1, *ids("y")]) == wanted
