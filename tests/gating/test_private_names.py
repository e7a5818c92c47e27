"""A private name that another library drops costs one feature and one warning, and never the gate."""

import json
import subprocess
import sys
from collections import namedtuple

import pytest
from hypothesis import given
from hypothesis import strategies as st

from snn_rhythm.support import private, trees
from snn_rhythm.support.features import Feature

# PyTorch needs its own private names, so they are hidden only from our look-ups.
WITHOUT_ANY = """
import json, pkgutil, warnings
import snntorch as snn, torch
from torch import nn

resolve = pkgutil.resolve_name
def only_public(name):
    if "._" in name or "Disable" in name or name.endswith((".trace", ".extract_torch_graph")):
        raise AttributeError(name)
    return resolve(name)
pkgutil.resolve_name = only_public

with warnings.catch_warnings(action="error"):
    import snn_rhythm as sr

class Own(snn.Leaky):
    pass

with warnings.catch_warnings(record=True, action="always") as caught:
    results = []
    for lif in (snn.Leaky(0.5), Own(0.5)):
        sr.gate(lif, sr.Rhythm.from_steps(3, 1))
        mem, spikes = lif.init_leaky(), []
        for t in range(7):
            spk, mem = lif(torch.full((1, 9000), 3.0), mem.detach())
            spikes.append(spk.mean().item())
            if t == 3:
                lif.rhythm.on.fill_(2)
        results.append(spikes)
    sr.gate_model(sr.Sequential(nn.Linear(1, 4), snn.Leaky(0.9), nn.Linear(4, 2)), torch.rand(9, 2, 1), duty=0.5)
    net, x = sr.Sequential(lif), torch.full((7, 1, 1), 3.0)
    loop = sr.compile(lambda x: torch.stack([lif(step)[0] for step in x]))
    lif.init_leaky()
    results += [y.flatten().tolist() for y in (loop(x), net(x), net(x))]
print(json.dumps([results, [str(each.message) for each in caught if "cannot find" in str(each.message)]]))
"""


def test_gating_needs_no_private_name():
    run = subprocess.run([sys.executable, "-c", WITHOUT_ANY], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    results, warned = json.loads(run.stdout)
    assert results == [[1, 0, 0, 1, 1, 0, 1]] * 2 + [[1, 1, 0, 1, 1, 0, 1]] * 3
    assert len(warned) == len(set(warned))
    for loss in ("run the plain loop", "snntorch.utils.reset"):
        assert sum(loss in message for message in warned) == 1


def test_the_installed_pytorch_has_every_name():
    features = [value for value in vars(private).values() if isinstance(value, Feature)]
    assert features
    assert [name for feature in features for name in feature.missing] == []


def test_a_feature_warns_once_when_it_is_used():
    feature = Feature("nothing is counted")
    assert feature.needs("json.loads") is json.loads
    assert feature.is_available()
    count, parse = feature.calls("json._count", lambda text: 0), feature.calls("no_such_package._parse")
    with pytest.warns(RuntimeWarning, match=r"json\._count, no_such_package\._parse, so nothing is counted") as caught:
        assert (count("a"), count("b"), feature.is_available()) == (0, 0, False)
    assert len(caught) == 1
    with pytest.raises(RuntimeError, match="_parse"):
        parse()


Pair = namedtuple("Pair", "a b")


def nested(inner):
    return st.lists(inner) | st.tuples(inner) | st.builds(Pair, inner, inner) | st.dictionaries(st.text("ab"), inner)


@given(st.recursive(st.integers() | st.none(), nested, max_leaves=6))
def test_the_stand_ins_for_trees_agree_with_pytorchs(tree):
    assert trees.tree_leaves(tree) == private.tree_leaves(tree)
    assert repr(trees.tree_map_only(int, str, tree)) == repr(private.tree_map_only(int, str, tree))
    assert trees.tree_map(slice, tree, tree) == private.tree_map(slice, tree, tree)
