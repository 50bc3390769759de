import gc
import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

# Seeded, so that a run can be repeated. `--hypothesis-profile explore` draws new and many more examples.
settings.register_profile("seeded", derandomize=True, database=None, deadline=None, suppress_health_check=HealthCheck)
settings.register_profile("explore", settings.get_profile("seeded"), derandomize=False, max_examples=3000)
settings.load_profile("seeded")


def pytest_configure():
    gc.set_threshold(50_000)  # by default, the collector would walk each graph again after each call that pauses it


def pytest_collection_finish():
    gc.freeze()  # the modules and the tests stay to the end


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _failed_in_ci((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _failed_in_ci((yield))


def _failed_in_ci(report):
    """`.ci/run` installs all that the tests need, so there a skip would hide a broken setup."""
    if report.skipped and os.environ.get("CI") == "true" and not hasattr(report, "wasxfail"):
        report.outcome, report.longrepr = "failed", f"a test may not be skipped in CI: {report.longrepr[-1]}"
    return report


@pytest.fixture(scope="session")
def minilm():
    """Xenova/all-MiniLM-L6-v2 from Hugging Face."""
    hub = pytest.importorskip("huggingface_hub", reason="the `hub` extra is not installed")
    try:
        return Path(hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    except Exception as error:
        pytest.skip(f"cannot download MiniLM from Hugging Face: {type(error).__name__}")


@pytest.fixture(scope="session")
def exported_models():
    """The folder of real exports that the opt-in tests read. docs/architecture.md lists its files."""
    if "SPECC_MODELS" not in os.environ:
        pytest.skip("SPECC_MODELS does not name a folder of exported models")
    return Path(os.environ["SPECC_MODELS"])
