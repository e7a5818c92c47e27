"""The paper's neurons that snnTorch and Norse lack, and SE-adLIF. Each works bare or gated, and can be recurrent."""

from snn_rhythm.neurons.adaptive import ALIF, DEXAT
from snn_rhythm.neurons.base import Neuron
from snn_rhythm.neurons.dendritic import DHLIF
from snn_rhythm.neurons.gsn import GSN
from snn_rhythm.neurons.parametric import PLIF, AdLIF, Integrator, SEAdLIF

__all__ = ["ALIF", "DEXAT", "DHLIF", "GSN", "PLIF", "AdLIF", "Integrator", "Neuron", "SEAdLIF"]
