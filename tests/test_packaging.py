import re
import subprocess
import sys
import tomllib

import pytest
from packaging.requirements import Requirement

EXTRAS = [
    "norse",
    "spikingjelly",
    "nirtorch",
    "lightning",
    "typer",
    "pydantic",
    "tonic",
    "matplotlib",
    "optuna",
    "librosa",
    "soundfile",
]


def python(script, without=()):
    hide = f"import sys; sys.modules.update(dict.fromkeys({list(without)}))\n"
    return subprocess.run([sys.executable, "-W", "error", "-c", hide + script], capture_output=True, text=True)


def test_importing_is_light_and_silent():
    result = python("import snn_rhythm; print(*{'numba', 'triton', 'norse', 'lightning'} & set(sys.modules))")
    assert (result.returncode, result.stdout.strip(), result.stderr) == (0, "", "")


def test_help_needs_no_pytorch():
    script = """
import warnings; warnings.filterwarnings("ignore", module="typer")
from snn_rhythm_recipes.__main__ import main
sys.argv[1:] = ["--help"]; main()
"""
    result = python(script, ["torch"])
    assert result.returncode == 0, result.stderr
    assert "train" in result.stdout


def test_the_core_needs_no_extra():
    script = """
import snntorch as snn, torch, snn_rhythm as sr, snn_rhythm.analysis
net = sr.Sequential(sr.gate(snn.Leaky(0.9), sr.Rhythm.from_steps(2, 1)), engine="fused")
print(net(torch.full((4, 1, 1), 3.0)).flatten().tolist())
"""
    result = python(script, EXTRAS)
    assert result.stdout == "[1.0, 0.0, 1.0, 0.0]\n", result.stderr


@pytest.mark.parametrize(
    "script", ["from snn_rhythm_recipes.__main__ import main; main()", "from snn_rhythm_recipes import load"]
)
def test_a_missing_extra_is_answered_with_its_install_command(script):
    assert 'pip install "snn-rhythm[recipes]"' in python(script, EXTRAS).stderr


def test_the_recipes_import_only_what_the_extra_declares(pytestconfig):
    project = tomllib.loads((pytestconfig.rootpath / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    for path in (pytestconfig.rootpath / "recipes/snn_rhythm_recipes").rglob("*.py"):
        requirements = project["dependencies"] + extras["recipes"] + extras["onnx"] * (path.name == "exporting.py")
        declared = {re.match(r"\w+", each)[0] for each in requirements} | {"llvmlite"}  # Numba pins its own.
        imported = set(re.findall(r"^(?:from|import) (\w+)", path.read_text(), re.MULTILINE)) - sys.stdlib_module_names
        assert {name for name in imported - declared if not name.startswith("snn_rhythm")} == set(), path
        # tonic is GPL, and brings a package that needs a compiler from Python 3.12 on.
        assert "tonic" not in declared
        assert "import tonic" not in path.read_text()


@pytest.mark.parametrize(
    ("extra", "name", "broken"),
    [("norse", "torch", "2.16.0"), ("recipes", "typer", "0.12.4"), ("recipes", "librosa", "0.10.0")],
)
def test_versions_that_are_known_to_fail_are_excluded(pytestconfig, extra, name, broken):
    project = tomllib.loads((pytestconfig.rootpath / "pyproject.toml").read_text())["project"]
    requirements = map(Requirement, project["dependencies"] + project["optional-dependencies"][extra])
    assert any(each.name == name and broken not in each.specifier for each in requirements)
