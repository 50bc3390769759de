"""Embeddings, ranking and transcriptions."""

import io
import json
import wave

import numpy as np
import openai
import pytest

import specc
from specc.serve.model import ServedModel
from specc.serve.sentences import SentenceEncoder
from specc.serve.settings import ServeSettings
from tests import seq2seq
from tests.ascend.helpers import SOC
from tests.decoders import VOCABULARY, save_with_tokenizer
from tests.generate.test_audio import save_encoded
from tests.generate.test_encoders import WHISPER
from tests.serve.servers import NAME, served
from tests.sharding import model, values

TABLE, KINDS, HEAD = values((VOCABULARY, 8)), values((2, 8), seed=1), values((8, 1), seed=2) / 8
MODULES = [{"type": f"sentence_transformers.models.{kind}"} for kind in ("Transformer", "Pooling", "Normalize")]


def encoder(folder, pooling=None, scores=False, **files):
    """Saves an encoder whose states are its tokens' embeddings, in a repository's `onnx/`. Returns its bundle."""
    source = model(
        f"""g (int64[b,s] input_ids, int64[b,s] attention_mask, int64[b,s] token_type_ids)
            => (float[b,s,8] last_hidden_state{", float[b,1] logits" * scores}) {{
            words = Gather(table, input_ids) kinds = Gather(types, token_type_ids) last_hidden_state = Add(words, kinds)
            {"sums = ReduceSum<keepdims=0>(last_hidden_state, one) logits = MatMul(sums, head)" * scores}
        }}""",
        table=TABLE,
        types=KINDS,
        **{"one": [1], "head": HEAD} if scores else {},
    )
    file = save_with_tokenizer(source, folder, **files)
    (folder / "onnx").mkdir()
    file.rename(folder / "onnx/model.onnx")
    if pooling:
        (folder / "1_Pooling").mkdir()
        (folder / "1_Pooling/config.json").write_text(json.dumps(pooling))
    return specc.compile(folder, folder.with_name("bundle"), dp=2).path


def unit(vector):
    return vector / np.linalg.norm(vector)


def embedded(folder, text, pooling=None):
    sentences = SentenceEncoder(ServedModel(ServeSettings(str(folder), "", None, 1, 1, 1, None, None)), pooling)
    (feeds, length), head = sentences.encode("it", text), sentences.embedding
    with specc.Session(folder) as session:
        return head.vector(*session.run([head.output], feeds), length)


def test_embeddings_are_pooled_as_the_model_s_files_say(tmp_path):
    files = {"modules": MODULES, "sentence_bert_config": {"max_seq_length": 4, "do_lower_case": True}}
    bundle = encoder(tmp_path / "model", {"pooling_mode_mean_tokens": True, "pooling_mode_cls_token": False}, **files)
    texts = [[1, 2, 3], [4], [5, 6, 7], [8, 9, 10, 11]]
    expected = np.array([unit((TABLE[ids] + KINDS[0]).mean(0)) for ids in texts])
    with served(bundle) as server:
        words, create = [" ".join(f"W{it}" for it in ids) for ids in texts], server.client.embeddings.create
        for answer in (create(model=NAME, input=words), create(model=NAME, input=texts, encoding_format="float")):
            np.testing.assert_allclose([it.embedding for it in answer.data], expected, atol=1e-6)
            assert answer.usage.prompt_tokens == 11
        ranked = server.post("/v1/rerank", query=words[0], documents=words[::-1], top_n=3)["results"]
        assert [it["index"] for it in ranked] == np.argsort(-expected[::-1] @ expected[0])[:3].tolist()
        for fields, said in [
            ({"input": ["w1", "w1 w2 w3 w4 w5"]}, "input 1 has 5 tokens, but the model takes 1 to 4"),
            ({"input": [[-1]]}, "outside the vocabulary"),
            ({"input": ""}, "empty"),
            ({"input": "w1", "dimensions": 4}, "cannot be shortened"),
        ]:
            with pytest.raises(openai.BadRequestError, match=said):
                create(model=NAME, **fields)
        assert "no decoder" in server.ask("/v1/completions", {"prompt": "w1"})[1]


def test_pooling_is_never_guessed_and_passes_over_padding(tmp_path):
    states, bundle = TABLE[[1, 2, 3]] + KINDS[0], encoder(tmp_path / "model")
    with pytest.raises(specc.SpeccError, match="needs --pooling"):
        embedded(bundle, "w1")
    package = specc.export(bundle, tmp_path / "package", soc=SOC, dim={"b": 2, "s": 6}, build=False).path
    for folder in (bundle, package):
        for pooling, vector in {"cls": states[0], "mean": states.mean(0), "last": states[2]}.items():
            np.testing.assert_allclose(embedded(folder, "w1 w2 w3", pooling), unit(vector), atol=1e-6)
    with pytest.raises(specc.SpeccError, match="has 7 tokens"):
        embedded(package, "w1 " * 7, "cls")
    dense = encoder(tmp_path / "dense", {"pooling_mode": "cls"}, modules=[*MODULES, {"type": "models.Dense"}])
    with pytest.raises(specc.SpeccError, match="need its module Dense"):
        embedded(dense, "w1")


def test_an_encoder_s_bundle_takes_no_file_of_another_program(tmp_path):
    bundle = encoder(tmp_path / "model", config={"password": "secret"}, modules=["secret"])
    assert (bundle / "tokenizer.json").exists() and not (bundle / "config.json").exists()
    (tmp_path / "model/tokenizer.json").unlink()
    assert [path.name for path in specc.compile(tmp_path / "model", bundle, dp=2).path.glob("*.json")] == [
        "manifest.json"
    ]


def test_a_cross_encoder_scores_each_pair(tmp_path):
    with served(encoder(tmp_path / "model", scores=True)) as server:
        results = server.post("/v1/rerank", query="w1", documents=["w2", {"text": "w3"}, "w4"])["results"]
    logits = (TABLE[1] + TABLE[2:5] + KINDS.sum(0)) @ HEAD[:, 0]
    assert [it["document"]["text"] for it in results] == [f"w{index + 2}" for index in np.argsort(-logits)]
    np.testing.assert_allclose([it["relevance_score"] for it in results], 1 / (1 + np.exp(np.sort(-logits))), atol=1e-6)


def recording(samples, rate):
    with wave.open(data := io.BytesIO(), "wb") as file:
        file.setparams((1, 2, rate, 0, "NONE", ""))
        file.writeframes(np.int16(samples).tobytes())
    return data.getvalue()


def test_a_recording_is_transcribed_as_by_generate(tmp_path):
    folder = seq2seq.save(tmp_path / "whisper", takes_speech=True, max_length=12, **WHISPER | seq2seq.NO_REPEATS)
    mel = {"feature_size": seq2seq.BINS, "sampling_rate": 100 * seq2seq.FRAMES, "hop_length": 100, "chunk_length": 1}
    save_with_tokenizer(seq2seq.encoder(), folder, preprocessor_config=mel).unlink()
    (tmp_path / "speech.wav").write_bytes(data := recording(values((7000,)) * 3000, 8000))
    bundle = specc.compile(folder, tmp_path / "bundle", devices=1).path
    with specc.Generator(bundle) as generator:
        expected = [
            generator.generate(audio=tmp_path / "speech.wav", language=it).text[0].strip() for it in (None, "de")
        ]
    with served(bundle) as server:
        create = server.client.audio.transcriptions.create
        assert create(model=NAME, file=("a", data)).text == expected[0] != ""
        assert create(model=NAME, file=("a", data), language="de", response_format="text") == expected[1] + "\n"
        *deltas, done = create(model=NAME, file=("a", data), stream=True)
        assert "".join(it.delta for it in deltas) == done.text == expected[0]
        joined = save_encoded(tmp_path / "a.mp3", "mp3", seconds=2).read_bytes() * 2  # which generate warns of
        assert create(model=NAME, file=("a", joined)).text
        for fields, said in [
            ({"file": ("a", recording(np.zeros(1801), 1))}, "longer than 30 minutes"),
            ({"file": ("a.m3u8", f"#EXTM3U\n#EXTINF:1,\n{tmp_path}/speech.wav\n".encode())}, "no audio"),
            ({"file": ("a", data), "prompt": "Hello"}, "prompt is not supported"),
        ]:
            with pytest.raises(openai.BadRequestError, match=said):
                create(model=NAME, **fields)
        assert server.ask("/v1/audio/transcriptions", {"file": str(tmp_path / "speech.wav")})[0] == 400
