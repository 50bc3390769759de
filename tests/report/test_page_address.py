"""The page's address: links into it, and Back."""

import pytest

import specc
from tests.report.helpers import heading, mlp
from tests.sharding import model

pytestmark = pytest.mark.filterwarnings("ignore::specc.SpeccWarning")


def shown(browser):
    return heading(browser), *browser.each("#detail p strong"), *browser.each("#detail p .layout")


def test_back_undoes_one_run_of_arrows_or_typing_at_a_time(browser, show):
    def note():
        states.append((shown(browser), browser.each("#search", "value"), browser.each("#only-transfers", "checked")))

    states = []
    show(mlp(), tp=2)
    note()
    browser.click(".row", "up/MatMul")
    note()
    for keys in (["ArrowDown", "ArrowDown", "Enter"], ["ArrowDown", "ArrowDown"]):
        for key in keys:
            browser.press(key)
        note()
    for text in ("l", "layer.2", "layer.2 act"):
        browser.search(text)
    browser.press("Enter")
    note()
    browser.search("down")
    note()
    browser.click("#only-transfers")
    note()
    assert len({repr(state) for state in states}) == 7
    assert (states[2][0][0], states[4][0][0]) == ("MatMul /layer.0/down/MatMul", "Relu /layer.2/act/Relu")
    for expected in states[-2::-1]:
        browser.go(-1)
        note()
        assert states.pop() == expected
    browser.go(6)
    note()
    assert states[-1] == states[-2]


def test_arrows_go_on_from_where_back_leads(browser, show):
    show(mlp(), tp=2)
    browser.click(".row", "up/MatMul")
    browser.press("ArrowDown")
    browser.press("ArrowDown")
    browser.go(-1)
    browser.press("ArrowDown")
    assert heading(browser) == "Relu /layer.0/act/Relu"


@pytest.mark.parametrize("options", [{"tp": 2, "sequence_parallel": True, "dp": 2}, {"pp": 3}])
def test_every_selection_comes_back_from_its_address(browser, show, options):
    source = mlp()
    source.graph.node[-1].input[1] = "x1"  # so that one tensor is sent on twice
    show(source, **options)
    wrong = browser.evaluate("""plan.rows.flatMap((row, index) => tensorsOf(row).filter((held) => {
        select(index, held, "arrows");
        select(index ? 0 : 1, null, null);
        followAddress();
        return selectedRow !== index || selectedTensor !== held;
    }))""")
    assert wrong == [] and browser.evaluate("plan.rows.filter((row) => row.is_transfer).length") >= 3


def test_a_link_finds_its_tensor_after_a_recompile(browser, show, tmp_path):
    show(mlp(), tp=2)
    browser.search("AllReduce down2")
    browser.search(" ")
    link = browser.evaluate("location.hash").partition("&search")[0]
    assert (heading(browser), link) == ("AllReduce down2", "#tensor=down2&collective=AllReduce")
    for options, expected in (({"tp": 2, "pp": 2}, "AllReduce down2"), ({"dp": 2}, "MatMul /layer.2/down/MatMul")):
        show(mlp(), **options)
        browser.open(tmp_path / "plan.html", address=link)
        assert shown(browser)[:2] == (expected, "down2")
    for stale in ("#tensor=down2&row=1", "#node=gone&tensor=down2", "#node=/layer.0/Add&tensor=down2"):
        browser.open(tmp_path / "plan.html", address=stale)
        assert shown(browser)[:2] == ("MatMul /layer.2/down/MatMul", "down2")


def test_the_address_takes_the_names_that_the_command_takes(browser, show, tmp_path):
    text = """g (float[4096,2] x) => (float[4096,64] y) {
        ["/fc/MatMul"] h = MatMul(x, w)  ["/fc/Add"] b = Add(h, bias)
        ["/fc/Tanh"] t = Tanh(b)  ["/out/Neg"] y = Neg(t) }"""
    show(model(text, w=(2, 64), bias=(4096, 64)), devices=1)
    for name in ("/fc/Add", "fc", "out", "b", "y"):
        node = specc.explain(tmp_path / "bundle", node=name).as_dict()["node"]
        browser.open(tmp_path / "plan.html", address=f"#node={name}")
        assert heading(browser) == f"{node['op']} {node['name']}"
    assert specc.explain(tmp_path / "bundle", tensor="fc.weight").as_dict()["tensor"]["name"] == "w"
    browser.open(tmp_path / "plan.html", address="#tensor=fc.weight")
    assert shown(browser)[:2] == ("MatMul /fc/MatMul", "w")
    browser.open(tmp_path / "plan.html", address="#node=<b>+%")
    assert browser.each("#detail") == ["The plan has nothing called <b>+%."]


def test_search_finds_a_weight_by_its_module_and_arrows_keep_to_the_weights(browser, show):
    show(mlp(12), tp=2)
    browser.search("layer.1.up.weight")
    assert (browser.each(".note"), shown(browser)[1]) == (["1 found"], "w1")
    assert browser.evaluate("location.hash") == "#node=/layer.1/up/MatMul&tensor=w1&search=layer.1.up.weight"
    browser.search("down.weight")
    browser.press("ArrowDown")  # from the box to the first row
    for layer in range(3):
        assert shown(browser)[1:] == (f"v{layer}", "[32/tp, 16]")
        browser.press("ArrowDown")
