"""A module imports only from its own layer and from those listed before it."""

import ast
import itertools

import pytest

STAGES = ["ir", "backends", "capture", "passes", "lowering", "planning", "runtime"]
CORE = [
    *("errors", "support", "functional", "surrogates", "clock", "rhythms", "phase", "adapter", "conventions"),
    *("gating", "neurons", "sequence", *(f"compiler.{stage}" for stage in STAGES), "frontends", "selection"),
    *("analysis", "testing"),
]
RECIPES = [
    *("errors", "support", "config", "data", "models", "task", "settings", "own_data", "training", "enhancement"),
    *("tasks", "report", "reproduction", "benchmark", "commands", "__main__"),
]
LAYERS = [
    *(f"snn_rhythm.{layer}" for layer in CORE),
    "snn_rhythm",
    "snn_rhythm_adapters",
    *(f"snn_rhythm_recipes.{layer}" for layer in RECIPES),
    "snn_rhythm_recipes",
    "studies",
]
HOSTS = {"snntorch", "norse", "spikingjelly"}


def layer_of(name):
    return max((layer for layer in LAYERS if f"{name}.".startswith(f"{layer}.")), key=len, default=None)


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.fixture(scope="module")
def modules(pytestconfig):
    root = pytestconfig.rootpath
    folders = [root / "snn_rhythm", *(root / "adapters").glob("s*"), *(root / "recipes").glob("s*")]
    pairs = itertools.chain.from_iterable(((folder, path) for path in folder.rglob("*.py")) for folder in folders)
    return {".".join(path.relative_to(folder.parent).with_suffix("").parts): path for folder, path in pairs}


def test_imports_run_one_way(modules):
    assert {layer_of(name) for name in modules} == set(LAYERS)
    upward = [
        f"{name} imports {imported}"
        for name, path in modules.items()
        for imported in imports_of(path)
        if layer_of(imported) and LAYERS.index(layer_of(imported)) > LAYERS.index(layer_of(name))
    ]
    assert upward == []


def test_every_module_belongs_to_a_layer(modules):
    loose = [name for name in modules if layer_of(name) in ("snn_rhythm", "snn_rhythm_recipes")]
    assert [name for name in loose if not name.endswith(".__init__")] == []


def test_the_core_imports_no_host(modules):
    core = [path for name, path in modules.items() if name.startswith("snn_rhythm.")]
    packages = {imported.partition(".")[0] for path in core for imported in imports_of(path)}
    assert "torch" in packages
    assert not packages & HOSTS
