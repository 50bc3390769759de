"""Whisper and T5 at `--tp 2` on two MPI ranks, in turns with their unsharded graphs on onnxruntime with two threads.

    [SPECC_MODELS=FOLDER] python benchmarks/encoder_decoders.py

T5 is measured if `SPECC_MODELS` has the folder `t5`, which is Optimum's export of google-t5/t5-small. Each time is that
of one whole greedy answer, the encoder included. Both sides must give the same tokens.
"""

import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from time import perf_counter

import numpy as np

NEW_TOKENS, CALLS, ROUNDS = 48, 5, 5
SPEECH = "Last winter was very cold, and the roads were closed for three weeks. Many people stayed at home. " * 3
WHISPER_PROMPT = [50258, 50259, 50359, 50363]  # transcribe English, without timestamps
PLAIN = {"suppress_tokens": None, "begin_suppress_tokens": None}


def timed(answer: Callable[[], list[int]]) -> str:
    tokens, times = answer(), []
    for _ in range(CALLS):
        start = perf_counter()
        answer()
        times.append(perf_counter() - start)
    return json.dumps([statistics.median(times), tokens])


def peer(folder: str, inputs: str) -> None:
    import onnxruntime

    options, feeds = onnxruntime.SessionOptions(), dict(np.load(inputs))
    options.intra_op_num_threads, options.log_severity_level = 2, 3
    encoder, decoder = (
        onnxruntime.InferenceSession(Path(folder, f"{name}.onnx"), options)
        for name in ("encoder_model", "decoder_model_merged")
    )
    pasts = [each for each in decoder.get_inputs() if each.name.startswith("past")]
    empty = {each.name: np.zeros((1, each.shape[1], 0, each.shape[3]), np.float32) for each in pasts}
    mask = {"encoder_attention_mask": feeds["attention_mask"]} if "attention_mask" in feeds else {}

    def answer() -> list[int]:
        (hidden,), tokens = encoder.run(["last_hidden_state"], feeds), []
        given = {**empty, **mask, "encoder_hidden_states": hidden, "input_ids": [[0] if mask else WHISPER_PROMPT]}
        for _ in range(NEW_TOKENS):
            names = [name for name in empty if not tokens or "decoder" in name]
            outputs = ["logits", *(name.replace("past_key_values", "present") for name in names)]
            logits, *caches = decoder.run(outputs, given | {"use_cache_branch": np.array([bool(tokens)])})
            tokens.append(int(logits[0, -1].argmax()))
            given |= {"input_ids": np.array([tokens[-1:]]), **dict(zip(names, caches, strict=True))}
        return tokens

    print(timed(answer))


def own(bundle: str, inputs: str) -> None:
    from mpi4py import MPI

    import specc

    feeds = dict(np.load(inputs))
    options = {"max_new_tokens": NEW_TOKENS, "ignore_eos": True, "settings": PLAIN}
    options |= {"language": "en"} if "input_features" in feeds else {}
    with specc.Generator(bundle, backend="mpi") as generator:
        result = timed(lambda: generator.generate(inputs=feeds, **options).tokens[0])
    if MPI.COMM_WORLD.rank == 0:
        print(result)


def whisper(scratch: Path) -> tuple[Path, dict[str, np.ndarray]]:
    from huggingface_hub import snapshot_download

    from specc.generate.audio import MelSettings, log_mel, read_audio

    subprocess.run(["espeak-ng", "-w", scratch / "speech.wav", SPEECH], check=True)
    features = log_mel(read_audio(scratch / "speech.wav", 16000), MelSettings(80))
    folder = snapshot_download("Xenova/whisper-tiny", ignore_patterns=["*quantized*"])
    return Path(folder, "onnx"), {"input_features": features[None]}


def t5(folder: Path) -> tuple[Path, dict[str, np.ndarray]]:
    from specc.generate.text import Text
    from specc.source.text_files import files_in

    ids = np.array([Text(files_in(folder), str(folder)).encode(f"translate English to German: {SPEECH}")])
    return folder, {"input_ids": ids, "attention_mask": np.ones_like(ids)}


def main(scratch: Path) -> None:
    import specc

    exported = Path(os.environ.get("SPECC_MODELS", scratch), "t5")
    cases = {"whisper-tiny": whisper(scratch)} | ({"t5-small": t5(exported)} if exported.exists() else {})
    mpiexec = shutil.which("mpiexec", path=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    print(f"| Model | onnxruntime | specc | Ratio | Range of the rounds |\n{'|---' * 5}|")
    for name, (folder, feeds) in cases.items():
        bundle = specc.compile(folder, scratch / "bundle", tp=2).path
        np.savez(inputs := scratch / "inputs.npz", **feeds)
        commands = (
            [sys.executable, __file__, "peer", folder, inputs],
            [mpiexec, "-n", "2", sys.executable, __file__, "own", bundle, inputs],
        )
        rounds = [[json.loads(subprocess.check_output(command)) for command in commands] for _ in range(ROUNDS)]
        if any(theirs[1] != ours[1] for theirs, ours in rounds):
            sys.exit(f"{name}: the two sides give different tokens")
        times = np.array([[seconds for seconds, _ in each] for each in rounds])
        (theirs, ours), ratios = np.median(times, 0), times[:, 1] / times[:, 0]
        spread = f"{ratios.min():.2f} to {ratios.max():.2f}"
        print(
            f"| {name} | {theirs * 1000:.0f} ms | {ours * 1000:.0f} ms | {ours / theirs:.2f} | {spread} |", flush=True
        )


if __name__ == "__main__":
    if sys.argv[1:]:
        {"peer": peer, "own": own}[sys.argv[1]](*sys.argv[2:])
    else:
        with tempfile.TemporaryDirectory() as place:
            main(Path(place))
