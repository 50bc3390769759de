"""pyproject.toml declares what the source imports, and nothing more."""

import ast
import sys
import tomllib
from pathlib import Path

from packaging.requirements import Requirement

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRAS = PROJECT["optional-dependencies"]
REQUIREMENTS = [Requirement(each) for each in PROJECT["dependencies"]]
REQUIREMENTS += [Requirement(each) for extra in EXTRAS.keys() - {"bench", "dev"} for each in EXTRAS[extra]]
REQUIREMENTS = [each for each in REQUIREMENTS if each.name != "specc"]
MODULES = {"protobuf": "google", "pyyaml": "yaml"}
# mpich gives mpiexec and the library that mpi4py loads, and starlette reads forms with the other.
INDIRECT = {"mpich", "python_multipart"}


def imported():
    for path in (path for folder in ("specc", "schemas", "converters") for path in (ROOT / folder).rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield node.module


def test_the_imports_are_the_dependencies():
    declared = {MODULES.get(each.name, each.name.replace("-", "_")) for each in REQUIREMENTS} - INDIRECT
    assert {name.partition(".")[0] for name in imported()} - sys.stdlib_module_names - {"specc"} == declared


def test_each_dependency_has_a_lower_bound():
    assert [each.name for each in REQUIREMENTS if not any(bound.operator == ">=" for bound in each.specifier)] == []
