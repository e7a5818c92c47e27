"""What a state dict holds, and what averaging does to it."""

import copy
import io

import pytest
import snntorch as snn
import torch
from torch import nn
from torch.optim import swa_utils

import snn_rhythm as sr

X = 3 * torch.rand(60, 2, 4, generator=torch.Generator().manual_seed(0))


def network(example=None, **options):
    torch.manual_seed(0)
    layers = nn.Linear(4, 64), snn.Leaky(0.9, threshold=0.3), nn.Linear(64, 8), snn.Leaky(0.9, threshold=0.1)
    options = {"period": (7, 29), "duty": 0.3} | options
    return sr.gate_model(sr.Sequential(*layers, engine="reference"), example, **options)


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    assert b"snn_rhythm" not in file.getvalue()
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def masks(net):
    net(X)
    return [net[layer].rhythm.mask(60) for layer in (1, 3)]


@pytest.mark.parametrize("example", [None, X])
@pytest.mark.parametrize(
    "options", [{"reset_on_wake": False}, {"period": (3, 5), "duty": 0.6}, {"seed": 2**40}, {"layers": ["1", "3"]}]
)
def test_whatever_changes_results_is_saved(example, options):
    saved, loaded = network(example, **options), network()
    loaded.load_state_dict(through_a_file(saved.state_dict()))
    assert torch.equal(loaded(X), saved(X))
    assert not torch.equal(loaded(X), network()(X))


def moving_average(average, net):
    for old, new in zip(average.state_dict().values(), net.state_dict().values(), strict=True):
        old.copy_(0.9 * old + 0.1 * new)


def moving_average_of_buffers(average, net):
    for old, new in zip(average.buffers(), net.buffers(), strict=True):
        old.data.copy_(0.9 * old + 0.1 * new)


def federated_mean(average, net):
    clients = [through_a_file(model.state_dict()) for model in (average, net, net)]
    mean = {key: sum(0.3 * client[key] + client[key] / 30 for client in clients) for key in clients[0]}
    average.load_state_dict({key: value.to(clients[0][key].dtype) for key, value in mean.items()})


def halved(average, net):
    average.load_state_dict({key: value.bfloat16() for key, value in net.state_dict().items()})


@pytest.mark.parametrize("example", [None, X])
@pytest.mark.parametrize("update", [moving_average, moving_average_of_buffers, federated_mean, halved])
def test_averaging_leaves_the_rhythm_intact(update, example):
    net = network(example)
    average = copy.deepcopy(net)
    for _ in range(20):
        update(average, net)
    torch.testing.assert_close(masks(average), masks(net))


@pytest.mark.parametrize("use_buffers", [False, True])
def test_an_average_made_before_the_first_call(use_buffers):
    net = network()
    ema = swa_utils.AveragedModel(net, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.9), use_buffers=use_buffers)
    own, expected = copy.deepcopy(net), masks(net)
    for _ in range(20):
        ema.update_parameters(net)
        moving_average(own, net)
    torch.testing.assert_close([masks(ema.module), masks(own)], [expected, expected])


def test_an_average_of_different_rhythms_is_refused():
    a, b = (network(X, seed=seed).state_dict() for seed in (0, 1))
    with pytest.raises(ValueError, match=r"1\.rhythm\.period .* same seed"):
        network(X).load_state_dict({key: (a[key] + b[key]) / 2 for key in a})


@pytest.mark.parametrize("was_used", [False, True])
def test_a_format_1_state_dict_with_a_gated_output_behaves_as_it_did(was_used):
    net, expected = network(), sr.Rhythm(8, period=(7, 29), duty=0.3, seed=77)
    old = dict(sr.ungate(network()).state_dict())
    for name in ("period", "on", "shift"):
        old[f"3.rhythm.{name}"] = getattr(expected, name).clone() if was_used else torch.empty(0, dtype=torch.long)
    net.load_state_dict(old | {"3.rhythm.wrap": torch.tensor(0), "3.rhythm.seed": torch.tensor(77)})
    assert torch.equal(masks(net)[1], expected.mask(60))
    assert "output layer" not in sr.summary(net)
