import os
import subprocess
import sys
import time
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest

import specc
from specc.cli import main
from specc.runtime.backends.launch import mpiexec
from specc.runtime.backends.shared import kernel
from tests.decoders import plain
from tests.runtime.bundles import SUM, cache, collectives_bundle, linear, numbers, split, with_weights, write_bundle

pytest.importorskip("mpi4py")


def job(ranks, *arguments, **variables):
    command = [mpiexec(), "-host", f"localhost:{ranks}", "-n", str(ranks), sys.executable, "-m", *map(str, arguments)]
    environment = os.environ | {"MPIEXEC_TIMEOUT": "240"} | variables
    return subprocess.run(command, cwd=Path(__file__).parents[2], env=environment, capture_output=True, text=True)


def run_arguments(bundle, **feeds):
    np.savez(bundle / "x.npz", **feeds)
    return ["run", str(bundle), "--inputs", str(bundle / "x.npz"), "-o", str(bundle / "y.npz"), "--backend", "mpi"]


def is_running(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", pid], capture_output=True, text=True).stdout.strip()
    return bool(state) and not state.startswith("Z")


def test_every_collective_gives_the_local_bits(tmp_path):
    dtypes = [np.float32, np.float16, ml_dtypes.bfloat16, np.int64, np.bool_]
    for dtype in dtypes:
        collectives_bundle(tmp_path / f"bundle_{np.dtype(dtype).name}", dtype)
    ended = job(3, "tests.runtime.mpi_rank", "collectives", tmp_path)
    assert ended.returncode == 0, ended.stderr
    assert len(list(tmp_path.glob("bundle_*.[012]"))) == 3 * len(dtypes)


def test_state_odd_values_and_errors_that_all_ranks_survive(tmp_path):
    cache(tmp_path / "cache")
    waits = [f"g (float[2] x) => (float[2] y) {{ y = ai.specc.Recv<peer={peer}>() }}" for peer in (1, 0)]
    write_bundle(tmp_path / "deadlock", waits)
    gather = "text = ai.specc.AllGather<group=[0, 1], axis=0>(words)"
    sender = f"(string[4] text) {{ list = SequenceConstruct(x, x)  {gather}\n = ai.specc.Send<peer=1>(list) }}"
    receiver = f"(string[4] text, seq(float[2]) both) {{ {gather}  both = ai.specc.Recv<peer=0>() }}"
    write_bundle(tmp_path / "odd", [f"g (float[2] x, string[2] words) => {body}" for body in (sender, receiver)])
    start = "g (int64[1] i, float[n] x, string[2] words) => (float[n] y, string[4] text)"
    start += " <float[2] t = {1, 2}, float[n] got> {"
    passing = ["\n = ai.specc.Send<peer=1>(own)  got = Neg(x)", "got = ai.specc.Recv<peer=0>()"]
    graphs = [
        f"{start} picked = Gather(t, i)  own = Mul(x, picked)  {gather}  {it}  both = Add(own, got)  y = {SUM}(both) }}"
        for it in passing
    ]
    write_bundle(tmp_path / "fragile", graphs, lambda rank: [split("i", 1, 0, 2, rank)])
    ended = job(2, "tests.runtime.mpi_rank", "state_and_errors", tmp_path)
    assert ended.returncode == 0, ended.stderr
    assert len(list(tmp_path.glob("done.*"))) == 2
    assert [ended.stderr.count(f"Warning: from {who}\n") for who in ("every rank", "rank 0", "rank 1")] == [1, 1, 1]


needs_compiled_part = pytest.mark.skipif(
    not kernel.IS_BUILT and not os.environ.get("CI"), reason="specc was installed without a C compiler"
)


@needs_compiled_part
@pytest.mark.parametrize(
    ("scenario", "variables"),
    [
        ("inlined_sums", {"SEGMENTS": "1"}),
        ("inlined_sums_without_a_compiler", {"SEGMENTS": "5"}),
        pytest.param("inlined_sums", {"SEGMENTS": "5", "MPIR_CVAR_NUM_CLIQUES": "3"}, id="three hosts"),
    ],
)
def test_sums_inside_a_segment_give_the_local_bits(tmp_path, scenario, variables):
    """The sums are independent, the ranks reach them by other ways, and only a constant or a shape needs some."""
    if "MPIR_CVAR_NUM_CLIQUES" in variables and "MPI4PY_LIBMPI" in os.environ:
        pytest.skip("only MPICH can take one host for several")
    everyone = 'ai.specc.AllReduce<group=[2, 0, 1], reduction="sum">'

    def graph(rank):
        outputs = ["float[1, n] a", "float[1, n] b", "float[2] c", "int64[2] d"]
        return f"""g (float[1, n] x, int64[1] i) => ({", ".join(outputs[::-1] if rank else outputs)})
            <float[2] t = {{1, 2}}, float[1, n] second, float[2] constant, float[1, n] unread> {{
            {"late = Neg(x)  first = Neg(late)" if rank else "first = Identity(x)"}
            a = {everyone}(first)  picked = Gather(t, i)  scaled = Mul(x, picked)
            second = {everyone}(scaled)  b = Neg(second)  again = Abs(t)
            constant = {everyone}(again)  c = Neg(constant)
            unread = {everyone}(x)  d = Shape(x) }}"""

    write_bundle(tmp_path / "sums", map(graph, range(3)), lambda it: [split("x", 2, 0, 3, it), split("i", 1, 0, 3, it)])
    ended = job(3, "tests.runtime.mpi_rank", scenario, tmp_path, **variables)
    assert ended.returncode == 0, ended.stderr
    assert len(list(tmp_path.glob("done.*"))) == 3


@needs_compiled_part
def test_sums_inside_a_segment_must_agree_in_size_and_type(tmp_path):
    kept = "is_kept = Cast<to=9>(x)  kept = Compress(x, is_kept)"
    sizes = f"g (float[2] x) => (float[?] y) {{ {kept}  y = {SUM}(kept) }}"
    write_bundle(tmp_path / "sizes", [sizes] * 2, lambda rank: [split("x", 1, 0, 2, rank)])
    types = [
        f"g (float[2] x) => (float[2] z) <{kind}[2] y> {{ own = Cast<to={to}>(x)  y = {SUM}(own)  z = Cast<to=1>(y) }}"
        for kind, to in (("float", 1), ("int32", 6))
    ]
    write_bundle(tmp_path / "types", types)
    ended = job(2, "tests.runtime.mpi_rank", "odd_sums", tmp_path)
    assert ended.returncode == 0, ended.stderr
    assert len(list(tmp_path.glob("done.*"))) == 2


@pytest.mark.opt_in  # it takes 13 GiB
def test_tensors_over_2_gib(tmp_path):
    ended = job(2, "tests.runtime.mpi_rank", "large_tensors", tmp_path)
    assert ended.returncode == 0, ended.stderr
    assert len(list(tmp_path.glob("done.*"))) == 2


def test_a_rank_that_leaves_a_stream_ends_the_job(tmp_path):
    specc.compile(plain(), tmp_path / "bundle", tp=2)
    ended = job(2, "tests.runtime.mpi_rank", "leaving_a_stream", tmp_path)
    assert (ended.returncode != 0, "rank 1 has exited" in ended.stderr) == (True, True)


@pytest.mark.parametrize(
    ("scenario", "message"),
    [
        ("killed", "Killed"),
        ("raising", "ZeroDivisionError"),
        ("exiting", "rank 1 has exited"),
        ("killed_in_a_sum", "Killed"),
        ("exiting_in_a_sum", "rank 1 has exited"),
    ],
)
def test_a_lost_rank_leaves_no_process_behind(tmp_path, scenario, message):
    linear(tmp_path / "bundle")
    ended = job(2, "tests.runtime.mpi_rank", scenario, tmp_path)
    assert ended.returncode != 0
    assert message in ended.stdout + ended.stderr
    assert "timed out" not in (ended.stdout + ended.stderr).lower()
    pids = [path.suffix[1:] for path in tmp_path.glob("pid.*")]
    deadline = time.monotonic() + 10
    while any(map(is_running, pids)) and time.monotonic() < deadline:
        time.sleep(0.1)
    assert [is_running(pid) for pid in pids] == [False, False]
    assert not [
        name for listed in tmp_path.glob("shared.*") for name in listed.read_text().split() if Path(name).exists()
    ]


def test_verify_starts_its_own_ranks(tmp_path, capfd):
    bundle, source, _ = linear(tmp_path / "bundle")
    onnx.save(source, tmp_path / "model.onnx")
    assert main(["verify", str(bundle), "--model", str(tmp_path / "model.onnx"), "--backend", "mpi"]) == 0
    assert capfd.readouterr().out.count("verified 1 output on 2 ranks") == 1


def test_a_failing_rank_ends_the_job_with_its_error(tmp_path, capfd):
    graph = f"g (int64[1] i) => (float[1] y) <float[2] t = {{1, 2}}> {{ own = Gather(t, i)  y = {SUM}(own) }}"
    bundle = write_bundle(tmp_path, [graph] * 2, lambda rank: [split("i", 1, 0, 2, rank)])
    assert main(run_arguments(bundle, i=[0, 7])) == 1
    assert "error: rank 1: onnxruntime cannot run" in capfd.readouterr().err
    assert not (bundle / "y.npz").exists()


def test_a_wrong_number_of_ranks(tmp_path):
    bundle = collectives_bundle(tmp_path, np.float32)
    ended = job(2, "specc", *run_arguments(bundle, x=numbers(18, 3)))
    assert ended.returncode == 2
    assert ended.stderr.count("the bundle has 3 ranks, but the job has 2") == 1


def test_two_stages_of_two_ranks_in_microbatches(tmp_path):
    layers = "\n".join(
        f"[up{n}] h{n} = MatMul(x{n}, u{n})  [act{n}] a{n} = Relu(h{n})  [down{n}] x{n + 1} = MatMul(a{n}, d{n})"
        for n in range(2)
    )
    shapes = {"u0": (8, 32), "d0": (32, 8), "u1": (8, 32), "d1": (32, 8)}
    weights = {name: numbers(*shape, seed=seed) for seed, (name, shape) in enumerate(shapes.items())}
    source = with_weights(f"g (float[batch, 8] x0) => (float[batch, 8] x2) {{ {layers} }}", **weights)
    nodes = {"up*": {"column": "tp"}, "down*": {"row": "tp"}, "*0": {"stage": 0}, "*1": {"stage": 1}}
    specc.compile(source, tmp_path / "bundle", spec={"mesh": {"pp": 2, "tp": 2}, "nodes": nodes})
    want = x = numbers(7, 8)
    for n in range(2):
        want = np.maximum(want @ weights[f"u{n}"], 0) @ weights[f"d{n}"]
    assert main([*run_arguments(tmp_path / "bundle", x0=x), "--microbatches", "3"]) == 0
    np.testing.assert_array_equal(np.load(tmp_path / "bundle" / "y.npz")["x2"], want, strict=True)
    np.testing.assert_array_equal(specc.Session(tmp_path / "bundle").run(None, {"x0": x})[0], want)
