import re

import numpy as np
import pytest

import specc
from specc.bundle.record.read import read_plan
from specc.layout.cut import held_indices
from tests.report.helpers import HOSTILE, hostile, mlp
from tests.sharding import model


def test_like_layers_share_a_section_with_their_collectives_marked(browser, show):
    show(mlp(), dp=2, tp=2)
    assert browser.each("summary strong") == ["inputs", "layer.*"]
    assert browser.each("summary .chip") == ["0", "1", "2", "1 AllReduce"]
    browser.click("summary button", "2")
    assert browser.each(".row .op") == ["MatMul", "Relu", "MatMul", "AllReduce", "Add"]
    assert browser.each(".row.transfer", "title") == ["down2"]
    assert len(browser.each(".rows path")) == 6  # a chain of five, and the residual
    browser.click(".row.transfer")
    assert re.search(r"2.0 KiB.*MatMul leaves a partial sum.*--tp", browser.each("#detail")[0])


def test_many_layers_are_chosen_from_a_menu(browser, show):
    show(mlp(14), tp=2)
    browser.evaluate("const menu = document.querySelector('select'); menu.value = '13'; menu.onchange()")
    assert browser.each(".row.transfer", "title") == ["down13"]


def test_search_finds_nodes_by_their_tensors_and_layouts(browser, show):
    show(mlp(), dp=2, tp=2)
    browser.search("RELU layer.1")
    assert browser.each(".row", "title") == ["/layer.1/act/Relu"]
    browser.search("partial")
    assert browser.each(".row", "title") == [*(f"/layer.{n}/down/MatMul" for n in range(3)), "down0", "down1", "down2"]
    browser.search("w2")
    browser.click(".row")
    assert browser.each(".block") == ["ranks 0, 2", "ranks 1, 3"]
    assert browser.each("#holders .layout") == ["[:, 0:16]", "[:, 16:32]"]
    browser.search("no such thing")
    assert browser.each("#layers") == ["0 found"]
    browser.search(" ")
    browser.click("#only-transfers")
    assert browser.each(".row .op") == ["AllReduce"] * 3


def test_links_lead_back_to_the_annotation(browser, show):
    show(mlp(), dp=2)
    browser.search("layer.1/act")
    browser.click(".row")
    way = browser.each("#detail .facts:first-of-type .way button")
    assert way[0] == "up1" and "/layer.0/Add" in way and way[-1] == "x0"
    browser.click("#detail .way button", "x0")
    assert browser.each("#detail h2") == ["input x0"]


@pytest.mark.parametrize(
    ("shape", "layout"),
    [
        ((10, 6), [["a", "b"], "c"]),
        ((4, 12), ["c", {"factors": [[3, None], [4, "a"]]}]),
        ((3, 5), [["c", "a"], None]),
        ((2, 4, 3), ["b", "c", "a"]),
        ((6,), ["b"]),
    ],
)
def test_every_element_is_drawn_in_the_block_of_the_ranks_that_hold_it(browser, show, tmp_path, shape, layout):
    kind = f"float[{','.join(map(str, shape))}]"
    spec = {"mesh": {"a": 2, "b": 2, "c": 2}, "tensors": {"x": layout}}
    show(model(f"g ({kind} x) => ({kind} y) {{ y = Neg(x) }}"), spec=spec)
    assert browser.each("summary strong") == ["inputs", "graph"]
    (held,) = read_plan(tmp_path / "bundle").inputs.values()
    holds = np.zeros((8, *shape), bool)
    for rank in range(8):
        holds[rank][np.ix_(*(held_indices(cuts, n, rank) for cuts, n in zip(held.dims, shape, strict=True)))] = True

    rows, columns = int(np.prod(shape[:-1])), shape[-1]
    drawn = browser.evaluate(f"""{{
        document.querySelector(".blocks").scrollIntoView({{block: "center"}});
        const box = document.querySelector(".blocks").getBoundingClientRect();
        const at = (index, count, length) => ((index + 0.4) / count) * length;
        range({rows}).flatMap((row) => range({columns}).map((column) => document.elementFromPoint(
            box.x + at(column, {columns}, box.width), box.y + at(row, {rows}, box.height)).title));
    }}""")
    expected = [np.flatnonzero(ranks).tolist() for ranks in holds.reshape(8, -1).T]
    assert [ranks_in(title.partition(":")[0]) for title in drawn] == expected


def ranks_in(text):
    numbers = [int(number) for number in re.findall(r"\d+", text)]
    return list(range(numbers[0], numbers[1] + 1)) if "-" in text else numbers


def test_the_timeline_and_memory_are_drawn_to_scale(browser, show):
    data = show(mlp(), spec={"mesh": {"pp": 2}, "nodes": {"layer.2*": {"stage": 1}}})
    (send,) = data["collectives"]
    track = browser.each("#timeline .track:not(.scale)", "getBoundingClientRect().width")[0]
    widths = browser.each(".span.transfer", "getBoundingClientRect().width")
    assert widths == pytest.approx([track * send["seconds"] / data["seconds"]] * 2, abs=1)  # on both of its ends
    browser.click(".span.transfer")
    assert browser.each("#detail h2") == ["Send x2"]

    first, second = browser.each("#memory .weights", "getBoundingClientRect().width")
    assert first == pytest.approx(2 * second, abs=1) and second > 10


def test_names_stay_text(browser, show):
    show(
        hostile(),
        spec={"mesh": {HOSTILE[1]: 2}, "nodes": {"*": {"stage": 0}}, "tensors": {HOSTILE[4]: [None, HOSTILE[1]]}},
    )
    seen = ""
    for index in range(browser.evaluate("plan.rows.length")):
        seen += browser.evaluate(f"select({index}), document.body.innerText")
    assert all(name in seen for name in (*HOSTILE[:3], "\\x1b[2J\\u202e[red]名前\\u2028", "__proto__"))
    browser.search(HOSTILE[0])
    assert browser.each(".row .op") == ["input", "MatMul", "Add"]
    assert browser.evaluate("[window.hacked, document.images.length, document.scripts.length]") == [None, 0, 2]


def test_a_model_with_no_nodes_and_a_wide_mesh(browser, show):
    show(model("g (float[512,4] x) => (float[512,4] x) {}"), dp=256)
    assert len(browser.each(".block")) == 256
    assert browser.each("#memory span")[0] == "ranks 0-255"


def test_a_bucket_counts_as_one_collective(browser, show):
    data = show(specc.training_step(mlp(2), "squared_error", specc.SGD(0.1)), dp=2)
    sent = sum(not each["joins"] for each in data["collectives"])
    assert sent < len(data["collectives"])
    assert f"{sent} AllReduce" in browser.each("#figures dd")
    assert sum(int(chip.split()[0]) for chip in browser.each("summary .chip.transfer")) == sent
