"""A package imports only from the packages below it."""

import ast
from pathlib import Path

import pytest

SOURCE = Path(__file__).parents[2] / "src" / "voxlens"
API = "api"
LEVELS = {
    "commands": 9,
    API: 8,
    "studies": 8,
    "training": 6,
    "report": 5,
    "zoo": 4,
    "callbacks": 4,
    "adapters": 3,
    "datamodules": 2,
    "core": 1,
}
ALLOWED_PEERS = {(API, "studies"), ("studies", API)}


def iter_imported_packages(file):
    """A module directly in `voxlens` belongs to the API."""
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.ImportFrom):
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        else:
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        for root, *parts in (name.split(".") for name in names):
            if root == "voxlens":
                yield parts[0] if parts and parts[0] in LEVELS else API


@pytest.mark.parametrize("package", [name for name in LEVELS if name == API or (SOURCE / name).is_dir()])
def test_a_package_imports_only_from_lower_packages(package):
    files = list(SOURCE.glob("*.py") if package == API else (SOURCE / package).rglob("*.py"))
    violations = [
        f"{file.relative_to(SOURCE)} imports {other}"
        for file in files
        for other in iter_imported_packages(file)
        if other != package and LEVELS[other] >= LEVELS[package] and (package, other) not in ALLOWED_PEERS
    ]
    assert files
    assert not violations
