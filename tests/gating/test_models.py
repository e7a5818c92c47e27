"""`gate_model`, and gated models as PyTorch modules."""

import copy
import gc
import io
import pickle
import weakref

import norse.torch as norse
import pytest
import snntorch as snn
import torch
from snntorch import utils
from torch import nn
from torch.utils.checkpoint import checkpoint

import snn_rhythm as sr

SETTINGS = {"period": (2, 6), "duty": 0.5}
BOTH = ["1", "3"]


def bare_model():
    torch.manual_seed(0)
    options = {"threshold": 0.3, "init_hidden": True, "spike_grad": sr.surrogates.Rectangular()}
    return nn.Sequential(
        nn.Linear(4, 16), snn.Leaky(0.9, **options), nn.Linear(16, 16), snn.Synaptic(0.5, 0.9, **options)
    )


def model(seed=0):
    return sr.gate_model(bare_model(), layers=BOTH, seed=seed, **SETTINGS)


def inputs():
    return 2 * torch.rand(15, 4, 4, generator=torch.Generator().manual_seed(1))


def run(net, x=None):
    sr.reset(net)
    spikes = torch.stack([net(step) for step in (inputs() if x is None else x)])
    assert spikes.any()
    return spikes


def test_each_layer_and_seed_has_its_own_rhythm():
    nets = [model(0), model(1), model(0)]
    for net in nets:
        run(net)
    masks = [net[layer].rhythm.mask(30).numpy().tobytes() for net in nets for layer in (1, 3)]
    assert len(set(masks)) == 4
    assert masks[:2] == masks[4:]


def test_layers_are_chosen_by_name_with_their_own_settings():
    net = sr.gate_model(bare_model(), layers="3", **SETTINGS)
    assert [isinstance(net[index], sr.Gated) for index in (1, 3)] == [False, True]
    net = sr.gate_model(bare_model(), layers={"*": {}, "3": {"period": 4, "reset_on_wake": False}}, period=2, duty=0.5)
    run(net)
    assert sr.summary(net).splitlines()[1:] == [
        "1      Leaky     size=(16,), period=2..2, mean_duty=0.500                       your settings",
        "3      Synaptic  size=(16,), period=4..4, mean_duty=0.500, reset_on_wake=False  your settings",
    ]


def test_a_failure_changes_nothing():
    net = nn.Sequential(snn.Leaky(0.9), snn.LeakyParallel(2, 2))
    with pytest.raises(sr.UnsupportedNeuronError, match="layer '1'"):
        sr.gate_model(net, steps=9)
    with pytest.raises(ValueError, match=r"no neuron matches 'lif'.*\['0', '1'\]"):
        sr.gate_model(net, layers=["0", "lif"])
    with pytest.raises(ValueError, match="no known neuron"):
        sr.gate_model(nn.Linear(2, 2))
    assert type(net[0]) is snn.Leaky


def test_ungate_restores_the_model():
    net = model()
    assert not torch.equal(run(net), run(bare_model()))
    sr.ungate(net)
    assert type(net[1]) is snn.Leaky
    assert net.state_dict().keys() == bare_model().state_dict().keys()
    assert torch.equal(run(net), run(bare_model()))
    utils.reset(net)
    assert torch.equal(run(sr.gate_model(net, layers=BOTH, **SETTINGS)), run(model()))


def test_ungated_weights_load_strictly():
    trained, net = bare_model(), model()
    nn.init.normal_(trained[0].weight)
    net.load_state_dict(trained.state_dict())
    assert torch.equal(run(net), run(sr.gate_model(trained, layers=BOTH, **SETTINGS)))


@pytest.mark.parametrize("source_used", [False, True])
@pytest.mark.parametrize("target_used", [False, True])
def test_the_state_dict_carries_the_rhythm(source_used, target_used):
    source, target, file = model(0), model(1), io.BytesIO()
    with torch.inference_mode():
        for net in [source] * source_used + [target] * target_used:
            run(net)
    torch.save(source.state_dict(), file)
    target.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert torch.equal(run(target), run(source))


def test_copies_are_independent_and_can_be_freed():
    net = model()
    with torch.no_grad():
        expected = run(net)
    for duplicate in (copy.deepcopy, lambda net: pickle.loads(pickle.dumps(net))):
        twin = duplicate(net)
        assert torch.equal(run(twin, inputs()[:9]), expected[:9])
        assert net[1].clock == 15
        alive = weakref.ref(twin[1])
        del twin
        gc.collect()
        assert alive() is None
    utils.reset(net)
    assert net[1].clock == 0


def test_the_fused_engine_keeps_no_model_alive():
    net = sr.Sequential(nn.Linear(4, 8), sr.gate(sr.neurons.PLIF(8), sr.Rhythm(**SETTINGS)), engine="fused")
    net(inputs())
    alive = [weakref.ref(part) for part in (*net.modules(), *net.parameters())]
    del net
    gc.collect()
    assert not any(ref() is not None for ref in alive)


def test_precisions_and_devices():
    expected = run(model())
    assert torch.equal(run(model().double(), inputs().double()), expected.double())
    with torch.autocast("cpu", torch.bfloat16):
        assert (run(model()) == expected).float().mean() > 0.97
    assert {buffer.device.type for buffer in model().to("meta").buffers()} == {"meta"}


@pytest.mark.parametrize("host", ["snntorch", "norse", "paper"])
def test_compiling_does_not_recompile_per_step(host):
    if host == "snntorch" and torch.__version__ < "2.10":
        pytest.skip("this PyTorch cannot compile even a bare snn.Leaky into one graph")
    graphs = []

    def counting_backend(graph, _):
        graphs.append(graph)
        return graph

    neuron = {"snntorch": snn.Leaky(0.9), "norse": norse.LIFCell(), "paper": sr.neurons.ALIF(4)}[host]
    sr.gate(neuron, sr.Rhythm(4, **SETTINGS), reset_on_wake=False)

    def run_with(call):
        sr.reset(neuron)
        result, spikes = neuron(inputs()[0]), []
        for step in 4 * inputs():
            result = call(step, *(result if host == "paper" else result[1:]))
            spikes.append(result[0])
        return torch.stack(spikes)

    torch.compiler.reset()
    assert torch.equal(run_with(torch.compile(neuron, backend=counting_backend, fullgraph=True)), run_with(neuron))
    assert 1 <= len(graphs) <= 2


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_is_right_or_refused(reentrant):
    lif = sr.gate(snn.Leaky(0.9), sr.Rhythm(**SETTINGS))

    def gradient(step):
        x, mem, total = inputs().requires_grad_(), torch.zeros(4, 4), 0
        for t in range(len(x)):
            spikes, mem = step(x[t], mem, t)
            total = total + spikes.sum()
        total.backward()
        return x.grad

    def timed(x, mem, t):
        return lif(x, mem, t=t)

    expected = gradient(timed)
    torch.testing.assert_close(gradient(lambda *args: checkpoint(timed, *args, use_reentrant=reentrant)), expected)
    with pytest.raises(RuntimeError, match="t=step"):
        gradient(lambda x, mem, t: checkpoint(lif, x, mem, use_reentrant=reentrant))
    x = inputs().requires_grad_()
    checkpoint(sr.Sequential(lif, engine="fused"), x, use_reentrant=reentrant).sum().backward()
    torch.testing.assert_close(x.grad, expected)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_nir_export_never_drops_the_rhythm():
    import nirtorch
    from snntorch.export_nir import export_to_nir

    def leaky():
        return nn.Sequential(nn.Linear(4, 4), snn.Leaky(torch.full((4,), 0.9), torch.ones(4), init_hidden=True))

    with pytest.raises(sr.UnsupportedNeuronError, match="NIR has no node for a rhythm"):
        export_to_nir(sr.gate_model(leaky(), layers="1", **SETTINGS), torch.ones(4))
    assert nn.Module.__call__.__module__ == "torch.nn.modules.module"
    with pytest.raises(sr.UnsupportedNeuronError, match="NIR has no node for a rhythm"):
        norse.to_nir(
            sr.gate_model(norse.SequentialState(nn.Linear(4, 4), norse.LIFCell()), layers="1", **SETTINGS),
            torch.ones(1, 4),
        )
    with pytest.raises(sr.UnsupportedNeuronError, match="NIR has no node for a rhythm"):
        nirtorch.torch_to_nir(sr.gate_model(leaky(), layers="1", **SETTINGS), {snn.Leaky: lambda module: None})
    assert "LIF" in str(export_to_nir(sr.ungate(sr.gate_model(leaky(), layers="1", **SETTINGS)), torch.ones(4)))
