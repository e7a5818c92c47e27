"""The benchmark's models and its way of timing."""

from dataclasses import replace

import pytest
import torch

from snn_rhythm_recipes.benchmark import cases, measure, networks


@pytest.mark.parametrize("case", [case for case in cases.SUITES["research"] if not case.is_stream])
def test_every_parameter_of_a_research_model_is_trained(case):
    case = replace(case, steps=4, batch=3)
    net = networks.build(case, cases.PLAIN)
    logits = net(networks.example(case))
    logits.square().sum().backward()
    assert logits.shape[0] == 3
    assert [name for name, each in net.named_parameters() if each.grad is None] == []


def test_varying_lengths_are_the_same_for_every_contender_and_mostly_new(monkeypatch):
    lengths = []
    monkeypatch.setattr(measure, "workload", lambda *_: lengths.append)
    (case,) = (case for case in cases.SUITES["research"] if case.has_varying_lengths)
    with torch.random.fork_rng([]):
        monkeypatch.setattr(measure.os, "environ", {})
        for contender in case.contenders("cpu"):
            measure.measure(case, contender, "cpu")
    first, second = lengths[: len(lengths) // 2], lengths[len(lengths) // 2 :]
    assert first == second
    assert 200 <= min(first) < 250
    assert len(set(first)) > 0.8 * len(first)
