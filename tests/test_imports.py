"""The rules about imports that the layers in pyproject.toml cannot state."""

import ast
import re
import sys
import tomllib
from functools import cache
from importlib.metadata import packages_distributions

from tests.conftest import ROOT

SETTINGS = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))
PACKAGES = SETTINGS["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]


@cache
def imports():
    """Each file of the wheel, with the parts of each name that it imports."""
    found = []
    for file in (file for package in PACKAGES for file in (ROOT / package).rglob("*.py")):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                module = node.module.split(".") if isinstance(node, ast.ImportFrom) else []
                found += [(file.relative_to(ROOT), module + alias.name.split(".")) for alias in node.names]
    return found


def distribution(requirement):
    return re.sub(r"[_.]", "-", re.match(r"[\w.-]+", requirement)[0]).lower()


def test_private_names_of_lightning_are_imported_in_one_folder():
    private = [file for file, parts in imports() if parts[0] == "lightning" and any(x[0] == "_" for x in parts)]
    assert {file.parent.as_posix() for file in private} == {"datamodules/core/lightning/internals"}


def test_the_dependencies_are_the_libraries_that_are_imported():
    project, providers = SETTINGS["project"], packages_distributions()
    declared = set(map(distribution, project["dependencies"] + project["optional-dependencies"]["exr"]))
    libraries = {parts[0] for _, parts in imports()} - sys.stdlib_module_names - set(PACKAGES)
    imported = {distribution(name) for library in libraries for name in providers.get(library, [library])}
    assert imported - declared <= {"pytest"}  # for datamodules.testing alone
    assert declared - imported <= {"lightning-utilities"}  # Lightning's, with a bound of our own
