import shutil

import pytest

import specc
from tests.report.browser import Browser


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    if not (program := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("there is no chromium on PATH")
    started = Browser(program, tmp_path_factory.mktemp("profile"))
    yield started
    started.close()


@pytest.fixture
def show(browser, tmp_path):
    def compile_and_open(source, width=1280, lengths=None, **options):
        compiled = specc.compile(source, tmp_path / "bundle", **options)
        data = specc.explain(compiled, html=tmp_path / "plan.html", dim=lengths).as_dict()
        browser.open(tmp_path / "plan.html", width)
        return data

    yield compile_and_open
    assert browser.complaints() == []
    assert {sent["request"]["url"] for sent in browser.seen("Network.requestWillBeSent")} == {
        (tmp_path / "plan.html").as_uri()
    }
