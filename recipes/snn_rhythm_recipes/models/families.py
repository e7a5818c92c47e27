"""The paper's model families, and SE-adLIF. Each has the settings that it uses, and no others."""

import sys
from collections.abc import Sequence
from typing import Annotated, Any, Literal

import snntorch as snn
import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, field_validator
from torch import Tensor, nn

import snn_rhythm as sr
from snn_rhythm_recipes.config import Config, ModelConfig, Section, SurrogateConfig
from snn_rhythm_recipes.support.registry import Registry

Normal = tuple[PositiveFloat, NonNegativeFloat]
"""A mean and a standard deviation."""
Decay = Annotated[float, Field(gt=0, lt=1)]


class ThresholdConfig(Section):
    threshold: PositiveFloat = 0.3


class LeakyConfig(ThresholdConfig):
    beta: Decay = 0.9
    layer_beta: dict[NonNegativeInt, Decay] | None = None
    """Other decays for single layers, counted from 0."""
    reset: Literal["zero", "subtract"] = "zero"

    def beta_of(self, index: int) -> float:
        return (self.layer_beta or {}).get(index, self.beta)


class TracesConfig(Section):
    threshold: PositiveFloat = 0.01
    tau_mem: Normal = (20, 0)
    tau_adapt: Normal = (200, 0)
    layer_tau_adapt: dict[NonNegativeInt, Normal] = Field(default={})
    """Other values for single layers."""


class AdaptiveConfig(TracesConfig):
    gains: list[NonNegativeFloat] = Field(default=[1.8], min_length=1)
    """Per layer; the last serves all further layers. 0 turns adaptation off."""


class DendriticConfig(Section):
    branches: PositiveInt = 8
    threshold: PositiveFloat = 1.0
    soma_logit: tuple[float, float] = (0, 4)
    branch_logit: tuple[float, float] = (0, 4)

    @field_validator("soma_logit", "branch_logit")
    @classmethod
    def _check_order(cls, bounds: tuple[float, float]) -> tuple[float, float]:
        if bounds[0] > bounds[1]:
            raise ValueError(f"expected [low, high], got {list(bounds)}")
        return bounds


class Recurrent(ModelConfig):
    recurrent: list[NonNegativeInt] = Field(default=[0])
    """The hidden layers that recur, counted from 0."""

    def check(self, config: Config, layers: Sequence[int]) -> None:
        super().check(config, layers)
        config.refuse_other_layers("model.recurrent", self.recurrent, layers)
        if self.recurrent and not set(self.recurrent) & set(layers):
            print(f"warning: no layer recurs, as the preset's model.recurrent is {self.recurrent}", file=sys.stderr)


class Normalizable(ModelConfig):
    batch_norm: bool = False
    """After each linear map, over batch and time."""

    def synapses(self, inputs: int, outputs: int) -> list[nn.Module]:
        if not self.batch_norm:
            return super().synapses(inputs, outputs)
        return [nn.Linear(inputs, outputs, bias=False), sr.FoldTime(nn.BatchNorm1d(outputs, momentum=0.05))]


class Ffsnn(Normalizable):
    """`ffsnn`: snnTorch's `Leaky`."""

    leaky: LeakyConfig = LeakyConfig()

    def neuron(self, index: int, inputs: int, size: int) -> nn.Module:
        leaky = self.leaky
        return snn.Leaky(leaky.beta_of(index), leaky.threshold, self.surrogate.build(), reset_mechanism=leaky.reset)

    def check(self, config: Config, layers: Sequence[int]) -> None:
        super().check(config, layers)
        config.refuse_idle_layers("model.leaky.layer_beta", self.leaky.layer_beta, "model.leaky.beta", layers)

    def _parametric(self, index: int, size: int, **options: Any) -> nn.Module:
        leaky = self.leaky
        options |= {"beta": leaky.beta_of(index), "threshold": leaky.threshold, "reset_mechanism": leaky.reset}
        return sr.neurons.PLIF(size, spike_grad=self.surrogate.build(), **options)


class Srnn(Ffsnn, Recurrent):
    """`srnn`: leaky neurons, with recurrent layers."""

    def neuron(self, index: int, inputs: int, size: int) -> nn.Module:
        if index not in self.recurrent:
            return super().neuron(index, inputs, size)
        # snn.RLeaky's reset to zero also discards the step's input, which the paper's SRNN keeps.
        return self._parametric(index, size, learn_beta=False, recurrent=True)


class Plif(Ffsnn):
    """`plif` and `lif`: `PLIF`, with a learned and a fixed decay."""

    def neuron(self, index: int, inputs: int, size: int) -> nn.Module:
        return self._parametric(index, size, learn_beta=self.family == "plif")


class Adlif(Normalizable):
    """`adlif`: `AdLIF`."""

    leaky: ThresholdConfig = ThresholdConfig()

    def neuron(self, index: int, inputs: int, size: int) -> nn.Module:
        return sr.neurons.AdLIF(size, threshold=self.leaky.threshold, spike_grad=self.surrogate.build())


class SeAdlif(Normalizable, Recurrent):
    """`se-adlif`: `SEAdLIF`."""

    leaky: ThresholdConfig = ThresholdConfig(threshold=1.0)

    def neuron(self, index: int, inputs: int, size: int) -> nn.Module:
        threshold, recurrent = self.leaky.threshold, index in self.recurrent
        return sr.neurons.SEAdLIF(size, threshold=threshold, recurrent=recurrent, spike_grad=self.surrogate.build())


class Adaptive(Normalizable, Recurrent):
    """What the families with adaptive thresholds share."""

    adaptive: TracesConfig = TracesConfig()

    def synapses(self, inputs: int, outputs: int) -> list[nn.Module]:
        layers: list[Any] = super().synapses(inputs, outputs)
        if not self.batch_norm:
            nn.init.xavier_uniform_(layers[0].weight)
            nn.init.zeros_(layers[0].bias)
        return layers

    def check(self, config: Config, layers: Sequence[int]) -> None:
        super().check(config, layers)
        own = self.adaptive.layer_tau_adapt
        config.refuse_idle_layers("model.adaptive.layer_tau_adapt", own, "model.adaptive.tau_adapt", layers)

    def _options(self, index: int, size: int) -> dict[str, Any]:
        adaptive = self.adaptive
        return {
            "spike_grad": self.surrogate.build(),
            "recurrent": index in self.recurrent,
            "threshold": adaptive.threshold,
            "tau_mem": _time_constants(adaptive.tau_mem, size),
            "tau_adapt": _time_constants(adaptive.layer_tau_adapt.get(index, adaptive.tau_adapt), size),
        }


class Alif(Adaptive):
    """`alif`, `lsnn` and `asrnn`: `ALIF`, learning no time constant, that of the adaptation, and both."""

    adaptive: AdaptiveConfig = AdaptiveConfig()

    def neuron(self, index: int, inputs: int, size: int) -> nn.Module:
        gain = self.adaptive.gains[min(index, len(self.adaptive.gains) - 1)]
        learned = {"learn_tau_mem": self.family == "asrnn", "learn_tau_adapt": self.family != "alif"}
        return sr.neurons.ALIF(size, gain=gain, **learned, **self._options(index, size))

    def check(self, config: Config, layers: Sequence[int]) -> None:
        super().check(config, layers)
        if len(self.adaptive.gains) > max(layers) + 1:
            config.refuse("model.adaptive.gains", f"it is longer than the layers, which are {list(layers)}")


class Dexat(Adaptive):
    """`dexat`: `DEXAT`, whose slower trace has `tau_adapt`."""

    def neuron(self, index: int, inputs: int, size: int) -> nn.Module:
        options = self._options(index, size)
        return sr.neurons.DEXAT(size, tau_adapt=(30.0, options.pop("tau_adapt")), **options)


class DhSfnn(ModelConfig):
    """`dh-sfnn`: `DHLIF`, read out by a leaky integrator."""

    owns_weights = True
    dendritic: DendriticConfig = DendriticConfig()

    def neuron(self, index: int, inputs: int, size: int, recurrent: bool = False) -> nn.Module:
        options = self.dendritic.model_dump()
        return sr.neurons.DHLIF(inputs, size, spike_grad=self.surrogate.build(), recurrent=recurrent, **options)

    def readout(self, inputs: int, outputs: int) -> list[nn.Module]:
        linear = super().readout(inputs, outputs)
        return [*linear, sr.neurons.Integrator(outputs, beta=torch.empty(outputs).uniform_(0, 4).sigmoid())]


class DhSrnn(DhSfnn, Recurrent):
    """`dh-srnn`: `dh-sfnn`, with recurrent layers."""

    def neuron(self, index: int, inputs: int, size: int, recurrent: bool = False) -> nn.Module:
        return super().neuron(index, inputs, size, index in self.recurrent)


class Gsn(ModelConfig):
    """`gsn`: `GSN`."""

    owns_weights = True
    batch_norm: bool = False
    """Inside each neuron."""

    def neuron(self, index: int, inputs: int, size: int) -> nn.Module:
        return sr.neurons.GSN(inputs, size, batch_norm=self.batch_norm, spike_grad=self.surrogate.build())

    def check(self, config: Config, layers: Sequence[int]) -> None:
        config.refuse("rhythm.reset_on_wake", "gsn neurons have no reset")


class OwnModule(ModelConfig):
    """`module`: the user's own, which `--model FILE.py:CLASS` names."""

    name: str = ""
    """A record of the class. It is never imported."""
    arguments: dict[str, Any] = Field(default={})
    """For its constructor."""
    batch_first: bool = False
    """Whether it takes [B, T, ...], not [T, B, ...]."""
    widths: list[PositiveInt] = Field(default=[1], exclude=True)
    dropout: float = Field(default=0.0, exclude=True)
    surrogate: SurrogateConfig = Field(default=SurrogateConfig(), exclude=True)

    def check(self, config: Config, layers: Sequence[int]) -> None:
        for key in ("widths", "dropout", "surrogate"):
            config.refuse(f"model.{key}", "your module builds its own layers; model.arguments reaches its constructor")


def _time_constants(normal: Normal, size: int) -> Tensor:
    return (normal[0] + normal[1] * torch.randn(size)).clamp(min=0.5)


BUNDLED: dict[str, type[ModelConfig]] = {
    "ffsnn": Ffsnn,
    "srnn": Srnn,
    "lif": Plif,
    "plif": Plif,
    "adlif": Adlif,
    "se-adlif": SeAdlif,
    "alif": Alif,
    "lsnn": Alif,
    "asrnn": Alif,
    "dexat": Dexat,
    "dh-sfnn": DhSfnn,
    "dh-srnn": DhSrnn,
    "gsn": Gsn,
    "module": OwnModule,
}
FAMILIES = Registry("model family", "snn_rhythm.families", BUNDLED)


def register_family(name: str, family: type[ModelConfig]) -> None:
    """Make a model family known in this process. Packages use the `snn_rhythm.families` entry points instead."""
    FAMILIES.add(name, family)
