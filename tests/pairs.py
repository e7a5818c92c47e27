"""Compares a compiled model with an equal one that is not compiled."""

import copy

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import snn_rhythm as sr
from snn_rhythm.compiler.runtime import loops

WIDTH, INPUTS = 6, 4
RHYTHM = {"period": (2, 5), "duty": 0.5}


def inputs(steps=9, batch=3, seed=0):
    return 3 * torch.rand(steps, batch, INPUTS, generator=torch.Generator().manual_seed(seed))


def outcome(net, model, *args, also=lambda model: ()):
    """Everything that the call returns or leaves behind, and the gradients of all that. An absent one is None."""
    results = [leaf for leaf in tree_leaves((net(*args), also(model))) if isinstance(leaf, torch.Tensor)]
    weights = torch.Generator().manual_seed(0)
    terms = [
        each * torch.randn(each.shape, generator=weights).to(each.device) for each in results if each.requires_grad
    ]
    leaves = [parameter for parameter in model.parameters() if parameter.requires_grad]
    grads = torch.autograd.grad(sum(map(torch.sum, terms)), leaves, allow_unused=True) if terms else ()
    return tree_map_only(torch.Tensor, lambda each: each.detach().cpu() + 0, (results, grads, model.state_dict()))


class Pair:
    """Two equal models, of which one is compiled. The other stays on the CPU."""

    def __init__(self, make, engine="fused", gated=True, device="cpu", **options):
        def build():
            torch.manual_seed(0)
            return sr.gate_model(make(), **RHYTHM, **options) if gated else make()

        self.device = device
        self.plain, self.model = build(), build().to(device)
        self.fast = sr.compile(self.model, engine)

    def check(self, *args, **options):
        results = []
        for net, model, device in ((self.fast, self.model, self.device), (self.plain, self.plain, "cpu")):
            torch.manual_seed(1)
            given = tree_map_only(torch.Tensor, lambda each, device=device: each.to(device), copy.deepcopy(args))
            results.append(outcome(net, model, *given, **options))
        torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)

    def change(self, edit):
        edit(self.plain), edit(self.model)


def recordings(monkeypatch):
    """Returns a list that gains an item whenever a loop is recorded."""
    made, capture = [], loops.LoopCapture
    monkeypatch.setattr(loops, "LoopCapture", lambda *args: made.append(args) or capture(*args))
    return made
