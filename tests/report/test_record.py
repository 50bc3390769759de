import pytest
from hypothesis import given, settings

import specc
from specc.api.planning import make_plan
from specc.bundle.record.read import read_plan
from specc.bundle.record.write import seal
from specc.bundle.write import write_bundle
from specc.report.plan import PlanReport
from specc.schemas.plan_pb2 import PlanRecord
from tests.random_graphs import annotated_graphs
from tests.report.helpers import mlp
from tests.sharding import model


def reasons(plan):
    return {
        repr(subject): [reason._replace(neighbour=repr(reason.neighbour)) for reason in found]
        for subject, found in plan.reasons.items()
        if found
    }


def assert_restored(plan, folder):
    write_bundle(plan, folder)
    restored = read_plan(folder)
    assert PlanReport(restored).as_dict() == PlanReport(plan).as_dict()
    assert [repr(held) for held in restored.holdings()] == [repr(held) for held in plan.holdings()]
    assert [each.step for each in restored.communications] == [each.step for each in plan.communications]
    assert reasons(restored) == reasons(plan)


@given(annotated_graphs(branches=False))
@settings(max_examples=60)
def test_any_plan_comes_back_from_its_record(tmp_path_factory, drawn):
    source, _, spec = drawn
    assert_restored(make_plan(source, spec=spec), tmp_path_factory.getbasetemp() / "restored")


@pytest.mark.parametrize(
    ("text", "weights", "tensors"),
    [
        pytest.param(
            "g (float[1,2,12,6] x) => (float[1,2,12,6] y) { y = Conv<pads=[1,1,1,1]>(x, w) }",
            {"w": (2, 2, 3, 3)},
            {"x": [None, None, "d", None]},
            id="halo",
        ),
        pytest.param(
            "g (float[n,8] x) => (float[n,8] y, int64[n,1] z) { y = Softmax(x)  z = ArgMax<axis=1>(x) }",
            {},
            {"x": [None, "d"]},
            id="statistics",
        ),
        pytest.param(
            """g (float[9] x) => (float[?] y) <int64[1] flat = {-1}, int64[2] column = {-1, 1}> {
                found = NonZero(x)  rows = Reshape(found, column)  cast = Cast<to=1>(rows)
                wide = Mul(cast, w)  y = Reshape(wide, flat) }""",
            {"w": (16,)},
            {"w": ["d"]},
            id="a length that only running tells",
        ),
        pytest.param(
            """g (float[4,6] x, bool c) => (float[4,6] y) {
                y = If(c) <then_branch = a () => (float[4,6] t) { t = Neg(x) },
                           else_branch = b () => (float[4,6] e) { e = Abs(x) }> }""",
            {},
            {"x": ["d", None]},
            id="subgraphs",
        ),
    ],
)
@pytest.mark.filterwarnings("ignore::specc.SpeccWarning")
def test_unusual_plans_come_back(tmp_path, text, weights, tensors):

    plan = make_plan(model(text, **weights), spec={"mesh": {"d": 2}, "tensors": tensors})
    assert_restored(plan, tmp_path / "bundle")


def test_like_layers_are_stored_once_and_ranks_cost_nothing(tmp_path):
    def record(layers, ranks):
        specc.compile(mlp(layers), tmp_path / "bundle", dp=ranks)
        return PlanRecord.FromString((tmp_path / "bundle" / "plan.pb").read_bytes())

    few, many, wide = record(2, 2), record(12, 2), record(2, 64)
    for table in ("layouts", "sizes", "shapes", "rules", "forms", "causes"):
        assert len(getattr(few, table)) == len(getattr(many, table)) > 0
    assert wide.ByteSize() == few.ByteSize()


@pytest.fixture
def record(tmp_path):
    return specc.compile(mlp(1), tmp_path / "bundle", tp=2).path / "plan.pb"


def test_no_damage_to_a_record_goes_unnoticed(record):
    whole = record.read_bytes()
    flipped = [whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :] for at in range(0, len(whole), 7)]
    for data in [*flipped, *(whole[:length] for length in range(0, len(whole), 41))]:
        record.write_bytes(data)
        with pytest.raises(specc.SpeccError, match=r"plan\.pb: "):
            read_plan(record.parent)


def resealed(path, change=lambda record: None, extra=b""):
    record = PlanRecord.FromString(path.read_bytes())
    record.ClearField("checksum")
    change(record)
    data = record.SerializeToString() + extra
    path.write_bytes(data + seal(data))


@pytest.mark.parametrize(
    "change",
    [
        lambda stored: setattr(stored.nodes[0], "form", 999),
        lambda stored: setattr(stored.values[0], "dtype", 999),
        lambda stored: setattr(stored.actions[0], "stage", 1),
        lambda stored: setattr(stored.stage_axis, "stride", 0),
        lambda stored: stored.shapes[0].sizes.pop(),
        lambda stored: stored.ClearField("actions"),
    ],
)
def test_a_record_that_was_written_wrongly_is_refused(record, change):
    resealed(record, change)
    with pytest.raises(specc.SpeccError, match="the record of the plan is invalid"):
        read_plan(record.parent)


def test_fields_that_a_later_version_added_are_passed_over(record):
    before = PlanReport(read_plan(record.parent)).as_dict()
    resealed(record, extra=bytes([0x98, 0x06, 1]))  # field 99
    assert PlanReport(read_plan(record.parent)).as_dict() == before
