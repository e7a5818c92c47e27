import pytest
import torch

from snn_rhythm.compiler.lowering import operations
from snn_rhythm.compiler.planning import planner
from snn_rhythm.compiler.runtime import chains
from snn_rhythm_recipes.commands import check


@pytest.fixture
def on_the_cpu():
    """The check is for every device."""


def test_every_engine_agrees_here(cli):
    printed = cli("check")
    assert f"torch {torch.__version__.partition('+')[0]}" in printed
    assert printed.count("agrees") == len(check.MODELS) * (1 + torch.cuda.device_count())


@pytest.mark.parametrize(("is_verified", "verdict"), [(True, "FAILS"), (False, "DIFFERS")])
def test_a_wrong_kernel_fails_the_command(cli, monkeypatch, capsys, is_verified, verdict):
    monkeypatch.setattr(check, "MODELS", dict([next(iter(check.MODELS.items()))]))
    monkeypatch.setitem(operations.ELEMENTWISE, "reciprocal", lambda x: 3 / x)
    if not is_verified:
        monkeypatch.setattr(planner, "verify", lambda *_, **__: None)
        monkeypatch.setattr(chains, "disagreement", lambda *_, **__: "")
    with pytest.raises(SystemExit, match="checks failed"):
        cli("check")
    assert verdict in capsys.readouterr().out
