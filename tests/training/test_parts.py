"""A batch that runs in parts gives the whole batch's update, or is refused."""

import numpy as np
import pytest

import specc
from specc import ops
from tests.sharding import model, values
from tests.training.test_options import assert_alike, trained

# The first rows have no label that counts, so parts that are weighted by their rows go wrong.
BATCH = {"x": values((14, 4)), "t": np.array([-100, -100, -100, -100, -100, 1, 2, 0, 1, 1, -100, 2, 2, 0])}
CONSTANTS = "float k = {0.3}, float one = {1}, int64 zero = {0}, int64[1] last = {1}, float[3] cw = {0.2, 1, 3}"
MASKED = """g = GreaterOrEqual(t, zero) m = Cast<to = 1>(g) e = ReduceSumSquare<keepdims = 0>(s, last) p = Mul(e, m)
    total = ReduceSum<keepdims = 0>(p) count = ReduceSum<keepdims = 0>(m)"""
MEAN = "q = Mul(s, s) mean = ReduceMean<keepdims = 0>(q)"

EXACT = {
    "ignored": "loss = SoftmaxCrossEntropyLoss<ignore_index = -100>(s, t)",
    "class weights": "l = LogSoftmax(s) loss = NegativeLogLikelihoodLoss<ignore_index = -100>(l, t, cw)",
    "scaled sum": 'l = SoftmaxCrossEntropyLoss<ignore_index = -100, reduction = "sum">(s, t) loss = Mul(l, k)',
    "masked mean": f"{MASKED} safe = Add(count, one) l = Div(total, safe) loss = Mul(k, l)",
    "weights that sum to 1": f"{MASKED} n = Div(p, count) loss = ReduceSum<keepdims = 0>(n)",
    "over the mask's mean": f"{MASKED} a = ReduceMean<keepdims = 0>(m) l = Div(total, a) loss = Mul(k, l)",
    "over the rows": f"{MASKED} size = Size(t) rows = Cast<to = 1>(size) loss = Div(total, rows)",
    "three terms": f"{MASKED} {MEAN} l = Div(total, count) r = ReduceL2<keepdims = 0>(w) loss = Sum(l, mean, r)",
}
REFUSED = {
    "not linear in": f"{MASKED} a = ReduceSum<keepdims = 0>(e) loss = Div(total, a)",
    r"\(Sqrt\) is not linear": f"{MEAN} loss = Sqrt(mean)",
    r"\(Sub\) gives each row": f"{MEAN} c = Sub(s, mean) d = Abs(c) loss = ReduceMean<keepdims = 0>(d)",
    r"\(MatMul\) makes each row": "z = Transpose(s) a = MatMul(s, z) loss = ReduceMean<keepdims = 0>(a)",
    r"\(Softmax\) takes statistics": "a = Softmax<axis = 0>(s) loss = ReduceSumSquare<keepdims = 0>(a)",
    r"\(ReduceMax\) needs all rows": "loss = ReduceMax<keepdims = 0>(s)",
    "would draw other numbers": "n = RandomNormalLike(s) a = Mul(n, s) loss = ReduceMean<keepdims = 0>(a)",
}


def own_loss(body, rows="N"):
    text = f"g (float[{rows},4] x, int64[{rows}] t) => (float loss) <{CONSTANTS}>"
    return model(f"{text} {{ h = MatMul(x, u) s = MatMul(h, w) {body} }}", u=(4, 4), w=(4, 3))


def after(source, batches=(BATCH,), loss="output", **options):
    return trained(source, batches, specc.SGD(0.01), loss, **options)


@pytest.mark.parametrize("name", EXACT)
def test_sums_and_weighted_means_are_exact(name):
    source, batches = own_loss(EXACT[name]), [BATCH, {key: it[3:] for key, it in BATCH.items()}]
    assert_alike(after(source, batches, accumulate=3), after(source, batches), 1e-5)


def test_a_weighted_mean_is_exact_in_a_pipeline():
    source = own_loss(EXACT["class weights"])
    assert_alike(after(source, accumulate=3, pp=2, dp=2, recompute=True), after(source), 1e-5)


@pytest.mark.parametrize("cause", REFUSED)
def test_rows_that_meet_are_refused_with_the_node(cause):
    with pytest.raises(specc.SpeccError, match=cause):
        after(own_loss(REFUSED[cause]), accumulate=2)


@pytest.mark.parametrize("rows", ["N", 4, 1])
def test_batch_statistics_are_refused(rows):
    source = model(
        f"""g (float[{rows},2,3] x) => (float[{rows},2,3] y) {{
            y, m2, v2 = BatchNormalization<training_mode = 1>(x, scale, bias, mean, variance) }}""",
        **dict.fromkeys(["scale", "bias", "mean", "variance"], np.ones(2, "f4")),
    )
    with pytest.raises(specc.SpeccError, match=r"\(BatchNormalization\) takes statistics over all rows"):
        specc.training_step(source, "squared_error", specc.SGD(), accumulate=2)


@pytest.mark.parametrize("rows", [1, 7, "N"])
def test_labels_of_flattened_rows_are_divided_with_them(rows):
    def network(rows):
        body = "f = Reshape(x, flat) y = MatMul(f, w)"
        return model(f"g (float[{rows},4] x) => (float[R,3] y) <int64[2] flat = {{-1, 2}}> {{ {body} }}", w=(2, 3))

    batches = [{"x": BATCH["x"], "labels": BATCH["t"].repeat(2)}]
    found = after(network(rows), batches, "cross_entropy", accumulate=14 if rows == 1 else 2)
    assert_alike(found, after(network("N"), batches, "cross_entropy"), 1e-5)


def test_a_fixed_batch_takes_means_and_refuses_what_may_be_a_sum():
    assert_alike(after(own_loss(EXACT["ignored"], 7), accumulate=2), after(own_loss(EXACT["ignored"])), 1e-5)
    for name, rows in (("scaled sum", 7), ("over the rows", 7), ("ignored", 1)):
        with pytest.raises(specc.SpeccError, match="export the model with a dynamic batch"):
            after(own_loss(EXACT[name], rows), accumulate=2)


def test_a_bound_batch_is_a_part_s():
    source = own_loss(EXACT["scaled sum"])
    assert_alike(after(source, accumulate=2, dim={"N": 7}), after(source), 1e-5)
    with pytest.raises(specc.SpeccError, match="leave it unbound"):
        after(own_loss(EXACT["over the rows"]), accumulate=2, dim={"N": 7})


@pytest.mark.parametrize(("first", "is_exact"), [(0, True), (-1, False)])
def test_a_mask_that_torchscript_flattens_is_read_by_row(first, is_exact):
    """At the position -1, each row reads the row before."""
    source = model(
        f"""g (float[N,4] x, int64[N] t) => (float loss)
            <int64 zero = {{0}}, int64 one = {{1}}, int64[1] four = {{4}}, int64[1,1] at = {{{first}}}> {{
            n = Size(t) r = Range(zero, n, one) rows = Unsqueeze(r, last) starts = Mul(rows, four) i = Add(at, starts)
            f = Flatten<axis = 2>(x) m = Gather(f, i) a = MatMul(m, w) loss = ReduceSumSquare<keepdims = 0>(a) }}""",
        last=np.array([1]),
        w=(1, 3),
    )
    if is_exact:
        assert_alike(after(source, accumulate=2), after(source), 1e-5)
    else:
        with pytest.raises(specc.SpeccError, match="a row's place"):
            after(source, accumulate=2)


def traced(loss):
    w = specc.Parameter(values((4, 3)), "w")
    return specc.jit(lambda x, t: loss(x @ w, t))


@pytest.mark.parametrize(
    "loss",
    [
        lambda s, t: (s * s).sum() / s.shape[0],
        lambda s, t: (s * s).mean() * s.shape[0],
        lambda s, t: ((s * s).sum(1) * (t >= 0)).sum() / (t >= 0).sum(),
    ],
)
def test_a_traced_function_runs_in_uneven_parts(loss):
    assert_alike(after(traced(loss), accumulate=3), after(traced(loss)), 1e-5)


@pytest.mark.parametrize(
    ("loss", "cause"),
    [(lambda s, t: ops.softmax(s @ s.T).max(), "each row depend"), (lambda s, t: s.sum() / len(s), "fixed number")],
)
def test_a_traced_function_that_needs_its_whole_batch_is_refused(loss, cause):
    with pytest.raises(specc.SpeccError, match=cause):
        after(traced(loss), accumulate=2)
