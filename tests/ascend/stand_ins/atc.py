"""A stand-in for ATC, for tests only. It checks its arguments and its model as ATC's documentation describes.

$STAND_IN_ATC = BEHAVIOUR[:OPERATOR] makes it misbehave, on every segment or on those with that operator.
"""

import os
import platform
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import onnx

sys.path.insert(0, str(Path(__file__).parents[3]))

from tests.ascend.rules_of_atc import aipp_violations, kernel_violations, violations
from tests.ascend.stand_ins.models import shape, write_model

FLAGS = {
    "framework": "5",
    "model": r"[\w./-]+\.onnx",
    "output": r"(?!.*\.om)[\w./-]+",
    "soc_version": r"Ascend\d[\w-]+",
    "input_format": "NCHW|NCDHW|ND",
    "input_shape": ".+",
    "precision_mode_v2": "fp16|origin|cube_fp16in_fp32out|mixed_float16|mixed_bfloat16|mixed_hif8|cube_hif8",
    "log": "debug|info|warning|error|null",
}
OPTIONAL_FLAGS = {
    "op_compiler_cache_mode": "enable|disable|force",
    "op_compiler_cache_dir": r"[\w./-]+",
    "enable_single_stream": "true|false",
    "allow_hf32": "true|false",
    "external_weight": "0|1",
    "host_env_os": "linux",
    "host_env_cpu": "aarch64|x86_64",
    "keep_dtype": r"[\w./-]+",
    "insert_op_conf": r"[\w./-]+",
    "fusion_switch_file": ".+",
}
FAILURES = {
    "old": "E19010: No parser is registered for Op [{node}, optype [ai.onnx::17::{op}]].",
    "8.x": "EZ3003: [PID: 41] 2025-04-01-10:00:00.123.456 No supported Ops kernel is found for [{node}_Cast].",
    "current": "[PID: 41] 2026-08-01-10:00:00.123.456 Not_Supported(E13010): No parser is registered for Op {node}.",
    "python": "ModuleNotFoundError: No module named 'decorator'",
}


def fail(*lines):
    print("ATC run failed, Please check the detail log, Try 'atc --help' for more information", *lines, sep="\n")
    sys.exit(255)


def read_flags():
    flags = dict(argument.removeprefix("--").partition("=")[::2] for argument in sys.argv[1:])
    for name in flags.keys() | FLAGS.keys():
        if not re.fullmatch((FLAGS | OPTIONAL_FLAGS).get(name, "(?!)"), flags.get(name, ""), re.ASCII):
            fail(f"E10001: Value [{flags.get(name)}] for parameter [--{name}] is invalid.")
    if not Path(flags.get("op_compiler_cache_dir", ".")).is_dir():
        fail("E10001: --op_compiler_cache_dir does not exist.")
    return flags


def misbehave(behaviour, node):
    if behaviour in FAILURES:
        fail(FAILURES[behaviour].format(node=node.name, op=node.op_type))
    if behaviour in ("crash", "killed"):
        os.kill(os.getpid(), signal.SIGSEGV if behaviour == "crash" else signal.SIGKILL)
    if behaviour == "hang":
        child = subprocess.Popen(["sleep", "60"])
        Path(os.environ["STAND_IN_DIR"], "child").write_text(str(child.pid))
        time.sleep(60)
    if behaviour == "silent":
        sys.exit(0)


def main():
    print("ATC start working now, please wait for a moment.", flush=True)
    flags = read_flags()
    with Path(os.environ["STAND_IN_DIR"], "atc-calls").open("a") as calls:
        print(*sys.argv[1:], file=calls)
    Path("kernel_meta").mkdir()
    if problems := list(violations(flags["model"])):
        fail(*problems)
    model = onnx.load(flags["model"])
    given = dict(entry.rpartition(":")[::2] for entry in flags["input_shape"].split(";"))
    if given != {info.name: ",".join(map(str, shape(info))) for info in model.graph.input}:
        fail("E10016: --input_shape does not match the model's inputs.")

    behaviour, _, op = os.environ.get("STAND_IN_ATC", "").partition(":")
    for node in model.graph.node:
        if op in ("", node.op_type):
            misbehave(behaviour, node)
    kept = Path(flags["keep_dtype"]).read_text().split() if "keep_dtype" in flags else []
    if set(kept) - {node.name for node in model.graph.node}:
        fail("E10042: --keep_dtype names a node that the model lacks.")
    problems = list(kernel_violations(model, flags["soc_version"], flags["precision_mode_v2"], kept))
    if "insert_op_conf" in flags:
        problems += aipp_violations(flags["input_format"], flags["precision_mode_v2"])
    if problems:
        fail(*problems)
    host = flags.get("host_env_cpu", platform.machine() if behaviour == "suffix" else "")
    path = Path(flags["output"] + (f"_linux_{host}.om" if host else ".om"))
    aipp = Path(flags["insert_op_conf"]).read_text() if "insert_op_conf" in flags else ""
    write_model(model, flags["soc_version"], path, flags.get("external_weight") == "1", aipp)
    if behaviour == "junk":
        path.write_bytes(path.read_bytes()[1:])
    print("ATC run success, welcome to the next use.")


if __name__ == "__main__":
    main()
