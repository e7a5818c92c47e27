"""Every supported neuron class, with settings that make it spike."""

from collections.abc import Callable
from importlib.util import find_spec
from typing import NamedTuple

import pytest
import snntorch as snn
import torch

import snn_rhythm as sr

N = 7


class Case(NamedTuple):
    make: Callable
    fused: bool = True
    scale: float = 1.0
    shape: tuple = (N,)


def decays():
    return torch.linspace(0.5, 0.95, N)


def learned():
    return {"beta": decays(), "threshold": decays() + 0.2, "learn_beta": True, "learn_threshold": True}


SNNTORCH = {
    "Leaky": Case(lambda: snn.Leaky(**learned())),
    "RLeaky": Case(lambda: snn.RLeaky(linear_features=N, **learned())),
    "Synaptic": Case(lambda: snn.Synaptic(alpha=decays(), learn_alpha=True, **learned())),
    "RSynaptic": Case(lambda: snn.RSynaptic(alpha=0.6, linear_features=N, **learned())),
    "Alpha": Case(lambda: snn.Alpha(alpha=0.97, **learned()), scale=3),
    "Lapicque": Case(lambda: snn.Lapicque(beta=0.8), scale=5),
    "SLSTM": Case(lambda: snn.SLSTM(N, N, threshold=0.05), fused=False),
    "SConv2dLSTM": Case(lambda: snn.SConv2dLSTM(2, 3, 3, threshold=0.05), fused=False, shape=(2, 4, 6)),
}
if hasattr(snn, "DeltaLeaky"):
    SNNTORCH["DeltaLeaky"] = Case(lambda: snn.DeltaLeaky(beta=decays(), learn_beta=True))


def _norse(name, *args, owns_weights=False, **options):
    cls = getattr(norse, name, None) or getattr(lif_adex_refrac, name)
    sizes = (N - 2, N) if owns_weights or "Recurrent" in name else ()
    return name, Case(lambda: cls(*sizes, *args), shape=sizes[:1] or (N,), **{"scale": 4.0, **options})


needs_norse = pytest.mark.skipif(not find_spec("norse"), reason="Norse is not installed")
NORSE, norse = {}, None
if find_spec("norse"):
    import norse.torch as norse
    from norse.torch.functional.izhikevich import tonic_spiking
    from norse.torch.module import lif_adex_refrac

    NORSE = dict(
        [
            *(
                _norse(family + form)
                for family in ("LIF", "LIFEx", "LIFAdEx", "LSNN")
                for form in ("Cell", "RecurrentCell", "", "Recurrent")
            ),
            *(
                _norse("Izhikevich" + form, tonic_spiking, scale=40.0)
                for form in ("Cell", "RecurrentCell", "", "Recurrent")
            ),
            *(
                _norse(family + form)
                for family in ("LIFRefrac", "LIFAdExRefrac")
                for form in ("Cell", "RecurrentCell", "Recurrent")
            ),
            *(_norse(name, fused=False) for name in ("LIFMCRecurrentCell", "LIFMCRefracRecurrentCell")),
            *(_norse(name) for name in ("IAFCell", "IAF", "LIFBoxCell", "LICell", "LI", "LIBoxCell")),
            _norse("LILinearCell", owns_weights=True),
            _norse("CobaLIFCell", norse.CobaLIFParameters(v_thresh=torch.tensor(-0.05)), owns_weights=True),
        ]
    )

PAPER = {
    "ALIF": Case(lambda: sr.neurons.ALIF(N, tau_mem=5 * decays(), tau_adapt=20 * decays(), recurrent=True)),
    "DEXAT": Case(lambda: sr.neurons.DEXAT(N, tau_mem=4.0, spike_grad=sr.surrogates.MultiGaussian())),
    "PLIF": Case(lambda: sr.neurons.PLIF(N, beta=decays()), scale=4),
    "AdLIF": Case(lambda: sr.neurons.AdLIF(N, recurrent=True), scale=8),
    "SEAdLIF": Case(lambda: sr.neurons.SEAdLIF(N, recurrent=True), scale=8),
    "DHLIF": Case(lambda: sr.neurons.DHLIF(5, N, branches=3, recurrent=True, threshold=0.05), scale=4, shape=(5,)),
    "GSN": Case(lambda: sr.neurons.GSN(5, N).eval(), shape=(5,)),
    "Integrator": Case(lambda: sr.neurons.Integrator(N)),
}

SPIKINGJELLY = {}
if find_spec("spikingjelly"):
    from spikingjelly.activation_based import neuron as jelly

    SPIKINGJELLY = {
        "IFNode": Case(lambda: jelly.IFNode(v_reset=None)),
        "LIFNode": Case(lambda: jelly.LIFNode(3.0, v_reset=-0.2, step_mode="m"), scale=3),
        "ParametricLIFNode": Case(lambda: jelly.ParametricLIFNode(decay_input=False, detach_reset=True)),
        "HalfThresholdIFNode": Case(jelly.HalfThresholdIFNode),
        "QIFNode": Case(lambda: jelly.QIFNode(step_mode="m"), scale=2),
        "EIFNode": Case(jelly.EIFNode, scale=2),
        "IzhikevichNode": Case(lambda: jelly.IzhikevichNode(a=0.1, b=0.2, step_mode="m"), scale=2),
        "KLIFNode": Case(lambda: jelly.KLIFNode(scale_reset=True), scale=2),
        "CUBALIFNode": Case(jelly.CUBALIFNode),
        "ComplementaryLIFNode": Case(jelly.ComplementaryLIFNode),
        "RAFNode": Case(jelly.RAFNode),
        "LIAFNode": Case(lambda: jelly.LIAFNode(torch.relu, False), scale=2),
        "TernaryIFNode": Case(jelly.TernaryIFNode),
        "TernaryLIFNode": Case(jelly.TernaryLIFNode, scale=2),
        "SLTTLIFNode": Case(jelly.SLTTLIFNode, scale=2),
        "ActivationAwareIFNode": Case(lambda: jelly.ActivationAwareIFNode(decays(), 0.1 * decays())),
        "SimpleIFNode": Case(jelly.SimpleIFNode),
        "SimpleLIFNode": Case(lambda: jelly.SimpleLIFNode(2.0, True, step_mode="m"), scale=2),
        "ILIFNode": Case(jelly.ILIFNode, fused=False),
    }

ALL = SNNTORCH | NORSE | SPIKINGJELLY | PAPER
