"""The page as a user works it: by keyboard and search, and in narrow windows."""

import pytest

import specc
from tests import decoders
from tests.report.helpers import heading, mlp
from tests.sharding import model

BOX = "getBoundingClientRect()"


@pytest.mark.parametrize(
    ("query", "count", "tensor"),
    [("[32/tp, 16]", 12, "v0"), ("/layer.*/act/Relu", 12, "act0"), ("layer.1 down weight", 1, "v1")],
)
def test_search_takes_what_the_page_prints(browser, show, query, count, tensor):
    show(mlp(12), tp=2)
    browser.search(query)
    assert (browser.each(".note"), browser.each("#detail p strong")) == ([f"{count} found"], [tensor])


@pytest.mark.parametrize("width", [390, 960, 1280])
def test_names_and_bars_can_be_read(browser, show, width):
    source = mlp(2)
    source.graph.node[1].name = "/layer.0/" + "long" * 80
    source.graph.node[2].name = "/layer.0/שלום עולם 1"
    show(source, width, dp=16, tp=4)
    browser.click(".row", "long")
    assert browser.evaluate("document.documentElement.scrollWidth") <= width
    assert min(browser.each(".row .quiet", f"{BOX}.width")) > 150
    assert min(browser.each("#memory .track", f"{BOX}.width")) > 300
    browser.click(".row", "שלום")
    assert browser.each("#detail h2 bdi") == ["/layer.0/שלום עולם 1"]


def test_memory_that_does_not_fit_comes_first_and_has_its_line(browser, show):
    data = show(mlp(), lengths={"batch": 2**30}, dp=2)
    assert "which has only 64.0 GiB" in browser.each(".cost")[0] and "of activations" in browser.each(".cost")[0]
    (left, _), (width, _), (line, _) = (
        browser.each(selector, f"{BOX}.{side}")
        for selector, side in (("#memory .track", "x"), ("#memory .track", "width"), (".limit", "x"))
    )
    assert line - left == pytest.approx(width * 2**36 / data["memory_bytes"], abs=1)
    assert browser.each("#live td") == ["64.0 GiB", "up0", "64.0 GiB", "act0", "32.0 GiB", "x0"]


def test_a_pipeline_shows_every_stage_and_its_bottleneck(browser, show):
    data = show(mlp(9), pp=8)
    slowest = max(data["ranks"], key=lambda rank: rank["compute_seconds"] + rank["transfer_seconds"])["stage"]
    labels = browser.each("#timeline p")
    assert [label.split()[1] for label in labels] == list("01234567") and "bottleneck" in labels[slowest]
    assert "bottleneck" not in labels[0] or slowest == 0
    assert browser.evaluate("timeline.scrollHeight - timeline.clientHeight") == 0
    assert "period" in browser.each("#figures dt") and "waits" in browser.each(".cost")[0]


def test_a_layer_does_not_span_the_wait_before_it(browser, show):
    source = model(
        """g (float[8,8] x, float[8,8] m) => (float[8,8] y) {
            ["/layer.1/Neg"] mask = Neg(m) ["/layer.0/MatMul"] h = MatMul(x, w) ["/layer.1/Add"] y = Add(h, mask) }""",
        w=(8, 8),
    )
    data = show(source, spec={"mesh": {"pp": 2}, "nodes": {"/layer.0/*": {"stage": 0}, "/layer.1/*": {"stage": 1}}})
    widths = browser.each('#timeline .scale:nth-of-type(3) [title="layer.1"]', f"{BOX}.width")
    busy = data["ranks"][1]["compute_seconds"] + data["ranks"][1]["transfer_seconds"]
    assert 0 < sum(widths) <= browser.evaluate("timeline.clientWidth") * busy / data["seconds"]


def test_the_timeline_zooms(browser, show):
    show(mlp(), tp=2)
    before = browser.each(".span", f"{BOX}.width")
    browser.click("#zoom button", "Zoom in")
    assert browser.each(".span", f"{BOX}.width") == pytest.approx([2 * width for width in before], abs=1)
    browser.click("#zoom button", "Fit")
    assert browser.each(".span", f"{BOX}.width") == before


def test_collectives_are_folded_and_sorted_by_time(browser, show):
    show(mlp(), spec={"mesh": {"tp": 2}, "tensors": {"x3": [None, "tp"]}, "nodes": {"layer.*.down": {"row": "tp"}}})
    times, kinds = (browser.each(f"tr[data-row] td:nth-child({column})") for column in (1, 2))
    assert len(kinds) < 3 and kinds[0].startswith(("2 x", "3 x"))
    assert times == sorted(times, key=lambda text: -float(text.split()[0]))


def test_uneven_blocks_and_all_their_holders(browser, show):
    spec = {"mesh": {"a": 8, "b": 4}, "tensors": {"x": [{"factors": [[3, "b"], [32, None]]}, None]}}
    show(model("g (float[96,4] x) => (float[96,4] y) { y = Neg(x) }"), spec=spec)
    cells = browser.each("#holders td")
    assert cells[3:6] == ["ranks 1, 5, 9, 13, 17, 21, 25, 29", "[32:64, :]", "shape [32, 4]"] and cells[-1] == "empty"


def test_arrows_move_through_rows_and_bars_and_tab_leaves_them(browser, show):
    show(mlp(), tp=2)
    for panel, key in (("layers", "ArrowDown"), ("timeline", "ArrowRight")):
        browser.click(".row", "up/MatMul")
        browser.evaluate(f"document.getElementById('{panel}').focus()")
        for _ in range(2):
            browser.press(key)
        assert heading(browser) == "Relu /layer.0/act/Relu"
        assert browser.evaluate(f"document.activeElement.closest('#{panel}') !== null")
        browser.press("Tab")
        assert browser.evaluate(f"document.activeElement.closest('#{panel}') === null")


def test_a_node_has_attributes_candidates_and_neighbours(browser, show, tmp_path):
    text = "g (float[8,4] x) => (float[8,4] y) { [m] h = Gemm<transB = 1>(x, w) [a] s = Softmax(h) [b] y = Add(s, h) }"
    show(model(text, w=(4, 4)), dp=2)
    browser.open(tmp_path / "plan.html", address="#node=m&tensor=h")
    assert browser.each("#name") == ["g"] and "transB=1" in browser.each("#detail")[0]
    assert browser.each(".links button") == ["m", "a", "b"]
    listed = specc.explain(tmp_path / "bundle", node="m").as_dict()["candidates"]
    assert [line.endswith("plan's") for line in browser.each(".candidates tr")[1:]] == [it["chosen"] for it in listed]


def test_a_decoder_shows_its_prompt_and_its_token(browser, show):
    show(decoders.plain(), tp=2)
    cells = browser.each("#tables section:first-child td")
    assert (cells[0], cells[7]) == ("prompt", "token") and "past=0" in cells[6] and "seq=1," in cells[13]
    assert "KV cache a rank" in browser.each("#figures dt")


def test_a_package_shows_its_builds_and_launches(browser, show, tmp_path):
    show(mlp(), tp=2)
    made = specc.export(tmp_path / "bundle", tmp_path / "package", soc="Ascend910B3", dim={"batch": 4}, build=False)
    specc.explain(made.path, html=tmp_path / "plan.html")
    browser.open(tmp_path / "plan.html")
    assert browser.each("h2") == ["Variants", "ATC builds"]
    assert browser.each("#tables section:first-child td") == ["batch=4", str(made.launches), "3"]
    assert len(browser.each("#tables section:last-child tr")) == 1 + made.segments
