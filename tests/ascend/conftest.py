import os
import shutil
import sys
import tempfile
from pathlib import Path

import pytest

from tests.ascend.helpers import STAND_INS, compile_libraries
from tests.ascend.stand_ins.atc_server import serving


@pytest.fixture(autouse=True)
def no_real_cann(monkeypatch, tmp_path):
    """These tests must not reach an installed CANN, which would take minutes and need NPUs."""
    folders = [folder for folder in os.environ["PATH"].split(os.pathsep) if not shutil.which("atc", path=folder)]
    monkeypatch.setenv("PATH", os.pathsep.join(folders))
    monkeypatch.setenv("ASCEND_HOME_PATH", str(tmp_path / "no-cann"))
    monkeypatch.delenv("ASCEND_TOOLKIT_HOME", raising=False)


@pytest.fixture(scope="session")
def atc_script():
    """The text of `atc`. Only an atc that is to misbehave starts afresh, since it must crash or hang as a process."""
    with tempfile.TemporaryDirectory() as folder, serving(address := f"{folder}/atc"):
        yield f"""#!/bin/sh
[ -n "$STAND_IN_ATC" ] || exec "{sys.executable}" -IS "{STAND_INS / "atc_client.py"}" "{address}" "$@"
"{sys.executable}" "{STAND_INS / "atc.py"}" "$@"
"""


@pytest.fixture
def cann(atc_script, monkeypatch, tmp_path):
    """An installation that has the stand-in atc. The stand-ins keep their records in its folder."""
    home = tmp_path / "cann"
    (home / "bin").mkdir(parents=True)
    (home / "version.info").write_text("Version=8.1.RC1\n")
    (home / "bin/atc").write_text(atc_script)
    (home / "bin/atc").chmod(0o755)
    monkeypatch.setenv("PATH", f"{home / 'bin'}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("ASCEND_HOME_PATH", str(home))
    monkeypatch.setenv("STAND_IN_DIR", str(home))
    return home


@pytest.fixture(scope="session")
def libraries(tmp_path_factory):
    if not shutil.which("cc"):
        pytest.skip("the stand-in ACL and HCCL libraries need a C compiler")
    return compile_libraries(tmp_path_factory.mktemp("lib64"), ["cc"])


@pytest.fixture
def npus(cann, libraries, monkeypatch):
    """The same, with the stand-in ACL and HCCL."""
    (cann / "lib64").symlink_to(libraries)
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))
    return cann
