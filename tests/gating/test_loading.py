"""`sr.load_state_dict`: a gated state dict into a model that has not been gated."""

import copy

import pytest
import snntorch as snn
import torch
from torch import nn
from torch.testing import assert_close

import snn_rhythm as sr

X = 3 * torch.rand(40, 3, 2, generator=torch.Generator().manual_seed(0))


def network(linear=nn.Linear):
    layers = [linear(2, 16), snn.Leaky(0.9, threshold=0.3), linear(16, 8), snn.Leaky(0.9, threshold=0.1), linear(8, 4)]
    return sr.Sequential(*layers, engine="reference")


@pytest.mark.parametrize(
    "gated",
    [
        lambda net: sr.gate_model(net, X, seed=3),
        lambda net: sr.gate_model(net, X, exclude="1", reset_on_wake=False),
        lambda net: sr.gate_model(net, steps=40, seed=3),
        lambda net: sr.gate(net[3], sr.Rhythm.pulse(8, period=(2, 5), length=13)) and net,
        lambda net: net,
    ],
)
@pytest.mark.parametrize("start", [network, lambda: sr.gate_model(network(), X, period=3, duty=0.4)])
def test_the_model_becomes_the_one_that_was_saved(gated, start):
    saved, net = gated(network()), start()
    assert sr.load_state_dict(net, saved.state_dict()) is net
    assert [isinstance(part, sr.Gated) for part in net] == [isinstance(part, sr.Gated) for part in saved]
    assert_close(net(X), saved(X), rtol=0, atol=0)


def test_lazy_layers_and_one_neuron():
    saved = sr.gate_model(network(), X)
    assert_close(sr.load_state_dict(network(lambda _, size: nn.LazyLinear(size)), saved.state_dict())(X), saved(X))
    neuron = sr.load_state_dict(snn.Leaky(0.5), saved[1].state_dict())
    assert torch.equal(neuron.rhythm.mask(40), saved[1].rhythm.mask(40))


def test_a_model_on_the_meta_device():
    saved = sr.gate_model(network(), X)
    state = sr.load_state_dict(network().to("meta"), saved.state_dict(), assign=True).state_dict()
    assert_close(state, saved.state_dict())


def test_the_settings_of_format_2_have_no_spacing():
    state = sr.gate_model(network(), period=(3, 9), duty=0.4).state_dict()
    old = {key: value[:8] if key.endswith("settings") else value for key, value in state.items() if "byte" not in key}
    net = sr.gate_model(network(), steps=40)
    net.load_state_dict(old)
    assert_close(net(X), sr.load_state_dict(network(), state)(X))


@pytest.mark.filterwarnings("ignore")
def test_lightning_loads_and_resumes(tmp_path):
    lightning = pytest.importorskip("lightning")

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = network()

        def training_step(self, x):
            return self.net(x).square().mean()

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

        def on_load_checkpoint(self, checkpoint):
            sr.load_state_dict(self, checkpoint["state_dict"])

    def trained(model, epochs, path=None):
        quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
        trainer = lightning.Trainer(accelerator="cpu", max_epochs=epochs, **quiet)
        trainer.fit(model, torch.utils.data.DataLoader([X], batch_size=None), ckpt_path=path)
        return trainer

    model, path = Model(), tmp_path / "last.ckpt"
    sr.gate_model(model.net, X)
    straight, resumed = copy.deepcopy(model), Model()
    trained(model, 1).save_checkpoint(path)
    assert_close(Model.load_from_checkpoint(path).net(X), model.net(X))
    trained(straight, 2)
    trained(resumed, 2, path)
    assert_close(resumed.net(X), straight.net(X))


def test_what_does_not_fit_is_named():
    state, net = sr.gate_model(network(), X).state_dict(), network()
    with pytest.raises(ValueError, match=r"rhythms for \['model.1', 'model.3'\].*\['1', '3'\]"):
        sr.load_state_dict(net, {f"model.{key}": value for key, value in state.items()}, strict=False)
    with pytest.raises(ValueError, match=r"first keys are \['epoch', 'state_dict'\]"):
        sr.load_state_dict(net, {"epoch": 3, "state_dict": state}, strict=False)
    with pytest.raises(TypeError, match="got str"):
        sr.load_state_dict(net, "model.pt")
    assert not isinstance(net[1], sr.Gated)
    del state["4.bias"]
    with pytest.raises(RuntimeError, match=r"Missing key.*4\.bias"):
        sr.load_state_dict(net, state)
    assert isinstance(sr.load_state_dict(net, state, strict=False)[1], sr.Gated)
