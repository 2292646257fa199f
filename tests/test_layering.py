"""Imports run one way, and heavy libraries load only where and when they are needed."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

import interfuse

ROOT = Path(interfuse.__file__).parent
SOURCES = sorted(str(path.relative_to(ROOT)) for path in ROOT.glob("*/**/*.py"))
LAYERS = ["cli", "bench", "interop", "adapters", "checkpoints", "nn", "ops", "dispatch", "backends", "formats"]
HOMES = {
    "llvmlite": ("backends/cpu",),
    "triton": ("backends/triton",),
    "diffusers": ("adapters", "bench"),
    "transformers": ("adapters", "bench"),
}


def imports(source):
    for node in ast.walk(ast.parse((ROOT / source).read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


@pytest.mark.parametrize("source", SOURCES)
def test_imports_run_one_way(source):
    layer = Path(source).parts[0]
    for package, *rest in imports(source):
        if package == "interfuse" and layer != "bench":
            assert rest and rest[0] in LAYERS[LAYERS.index(layer) :]
        assert Path(source).as_posix().startswith(HOMES.get(package, ""))
    if layer in ("ops", "backends", "formats"):
        assert not re.search(r"(?i)flux|minimax|\bh3\b|llama|qwen|\bwan\b", (ROOT / source).read_text())


def test_import_loads_no_heavy_library():
    code = (
        "import sys, interfuse; print(*{'triton', 'llvmlite', 'diffusers', 'transformers', 'rich'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == ""
