"""Every setting of a run, typed. Each model family adds its own, in `families`."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    PrivateAttr,
    SerializeAsAny,
    ValidationInfo,
    field_validator,
    model_validator,
)
from torch import nn

import snn_rhythm as sr
from snn_rhythm import surrogates
from snn_rhythm.rhythms.rules import Ranges
from snn_rhythm_recipes.errors import RecipeError


def _as_range(value: Any) -> Any:
    if isinstance(value, dict) or (isinstance(value, str) and not re.fullmatch(r"[\d.]+(e-?\d+)?", value)):
        raise ValueError(f"expected a number or [low, high], got {value!r}")
    return (value, value) if isinstance(value, int | float | str) else value


Fraction = Annotated[float, Field(ge=0, lt=1)]
Period = Annotated[tuple[int, int], BeforeValidator(_as_range)]
Duty = Annotated[tuple[float, float], BeforeValidator(_as_range)]


class Section(BaseModel):
    """A group of settings. Any other key is refused."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    @field_validator("*", mode="before")
    @classmethod
    def _refuse_truth_as_number(cls, value: Any, info: ValidationInfo) -> Any:
        if isinstance(value, bool) and cls.model_fields[str(info.field_name)].annotation not in (
            bool,
            bool | None,
            Any,
        ):
            raise ValueError(f"it is no switch, got {str(value).lower()}")
        return value


class SurrogateConfig(Section):
    shape: Literal["rectangular", "triangular", "exponential", "multi-gaussian"] = "rectangular"
    width: PositiveFloat = 1.0
    """The whole width of the rectangle or triangle, or twice the exponential's scale or the Gaussian's deviation."""
    height: PositiveFloat = 1.0
    """A factor on the surrogate."""

    def build(self) -> surrogates.Surrogate:
        if self.shape == "rectangular":
            return surrogates.Rectangular(self.width, self.height)
        if self.shape == "triangular":
            return surrogates.Triangular(self.width / 2, self.height)
        if self.shape == "exponential":
            return surrogates.Exponential(self.width / 2, self.height)
        return surrogates.MultiGaussian(sigma=self.width / 2, height=self.height / 2)


class ModelConfig(Section):
    """A model family: the settings under `model`, and the layers that they describe."""

    owns_weights: ClassVar[bool] = False
    """Whether its neurons take the layer's input as it is, with no linear map before them."""

    family: str
    widths: list[PositiveInt] = Field(min_length=1)
    outputs: PositiveInt | None = None
    """Filled in from the data, for tasks whose classes depend on it."""
    dropout: Fraction = 0.0
    pooling: Literal["mean", "last", "softmax-sum"] = "mean"
    """How a classifier turns its outputs over time into logits."""
    surrogate: SurrogateConfig = SurrogateConfig()

    def neuron(self, index: int, inputs: int, size: int) -> nn.Module:
        """The `size` bare neurons of hidden layer `index`, which has `inputs` inputs."""
        raise NotImplementedError(f"the family {self.family!r} defines no neuron")

    def synapses(self, inputs: int, outputs: int) -> list[nn.Module]:
        """The weights before a layer of neurons."""
        return [nn.Linear(inputs, outputs)]

    def readout(self, inputs: int, outputs: int) -> list[nn.Module]:
        """The layers from the last spikes to the outputs."""
        return [nn.Linear(inputs, outputs)]

    def check(self, config: "Config", layers: Sequence[int]) -> None:
        """Refuse settings that would do nothing in a network of these hidden layers."""


class RhythmConfig(Section):
    """What every rule has."""

    rule: str
    reset_on_wake: bool = False

    def check(self, config: "Config", layers: Sequence[int]) -> None:
        """Refuse settings that would do nothing with rhythms on these layers."""


class LayerRule(RhythmConfig):
    """A rule that draws each layer's rhythm from settings alone."""

    period: Period = (10, 50)
    layer_periods: dict[NonNegativeInt, Period] | None = None
    """Other ranges for single layers, counted from 0."""
    hidden_gain: PositiveFloat = 1.0
    """A fixed factor on the weights between hidden layers. It makes up for the fewer spikes of a gated layer."""
    readout_gain: PositiveFloat = 1.0
    """The same for the readout's weights."""

    @model_validator(mode="after")
    def _check_ranges(self) -> Self:
        for period in (self.period, *(self.layer_periods or {}).values()):
            Ranges.checked(period, getattr(self, "duty", 1), getattr(self, "phase", 0))
        return self

    def check(self, config: "Config", layers: Sequence[int]) -> None:
        config.refuse_idle_layers("rhythm.layer_periods", self.layer_periods, "rhythm.period", layers)
        if config.model.owns_weights or len(config.model.widths) < 2:
            config.refuse("rhythm.hidden_gain", "no linear layer lies between two hidden layers")

    def period_of(self, index: int) -> tuple[int, int]:
        return (self.layer_periods or {}).get(index, self.period)

    def build(self, index: int, size: Any, seed: int, length: int | None) -> sr.Rhythm:
        """The rhythm of layer `index`. `length` is that of the authors' pulse masks."""
        raise NotImplementedError


class DutyRule(LayerRule):
    """What the rules with a duty share."""

    duty: Duty = (0.1, 0.1)
    phase: float = 1.0
    """Phases run from 0 up to this."""


class SampleRule(DutyRule):
    """`sample`: independent draws, as the paper describes."""

    spacing: Literal["linear", "log"] = "linear"
    """"log" spreads the periods evenly in their logarithm, so that more of them are short."""

    def build(self, index: int, size: Any, seed: int, length: int | None) -> sr.Rhythm:
        period, phase = self.period_of(index), (0, self.phase)
        return sr.Rhythm(size, period=period, duty=self.duty, phase=phase, seed=seed, spacing=self.spacing)


class RampRule(DutyRule):
    """`ramp`: period, duty and shift rise along the layer, as in the authors' code."""

    rounding: Literal["ceil", "round"] = "ceil"

    def build(self, index: int, size: Any, seed: int, length: int | None) -> sr.Rhythm:
        period = self.period_of(index)
        return sr.Rhythm.ramp(size, period=period, duty=self.duty, phase=self.phase, rounding=self.rounding)


class PulseRule(LayerRule):
    """`pulse`: one on-step in each period, as in the authors' ECG code."""

    def build(self, index: int, size: Any, seed: int, length: int | None) -> sr.Rhythm:
        return sr.Rhythm.pulse(size, period=self.period_of(index), length=length)


class AutoRule(RhythmConfig):
    """`auto`, for the `folder` task: a short trial picks the rhythm, unless a period or a duty is given."""

    period: Period | None = None
    duty: Duty | None = None
    reset_on_wake: bool = True
    gain: bool | None = None
    """False leaves out the gain. Otherwise a new run has it, and one that is reopened has that of its weights."""
    compare: bool = True
    """False takes `gate_model`'s rule in place of the trial."""

    def check(self, config: "Config", layers: Sequence[int]) -> None:
        if self.period or self.duty:
            config.refuse("rhythm.compare", "a period or a duty is given")

    @model_validator(mode="after")
    def _check_ranges(self) -> Self:
        Ranges.checked(self.period or 1, self.duty or 1, 0)
        return self


RULES: dict[str, type[RhythmConfig]] = {"sample": SampleRule, "ramp": RampRule, "pulse": PulseRule, "auto": AutoRule}


class OptimConfig(Section):
    optimizer: Literal["adam", "adamw", "sgd"] = "adam"
    lr: PositiveFloat = 1e-3
    time_constant_lr: PositiveFloat = 1.0
    """A factor on the rate for the neurons' time constants."""
    weight_decay: NonNegativeFloat = 0.0
    """Applies to weight matrices only."""
    clip_norm: PositiveFloat | None = None
    label_smoothing: Fraction = 0.0
    schedule: Literal["constant", "step", "plateau", "cosine", "one-cycle"] = "constant"
    factor: Annotated[float, Field(gt=0, le=1)] = 1.0
    every: PositiveInt = 1
    """"step" multiplies the rate by `factor` every so many epochs; "plateau", after so many without a new best."""

    def check(self, config: "Config") -> None:
        if self.schedule not in ("step", "plateau"):
            for key in ("optim.factor", "optim.every"):
                config.refuse(key, f"optim.schedule is {self.schedule}, not step or plateau")
        elif self.factor == 1:
            for key in ("optim.schedule", "optim.every"):
                config.refuse(key, "optim.factor is 1")


class Config(Section):
    task: str
    preset: str
    seed: Annotated[int, Field(ge=0, lt=2**31)] = 0
    control: bool = False
    """Keep every gate open."""
    epochs: PositiveInt
    batch_size: PositiveInt
    """Over all devices together."""
    stop_at: float | None = None
    """End early once the validation metric is at least this good."""
    finish_if_diverged: bool = False
    """If the loss or a weight stops being finite, finish with the best epoch so far, in place of failing."""
    limit_batches: PositiveInt | None = None
    """Use only so many batches of each split, for a quick trial."""
    test: bool = True
    """Whether to score the test set at the end. Turn it off while tuning."""
    data_dir: Path | None = None
    data: dict[str, Any] = {}
    """The task's own options."""
    model: SerializeAsAny[ModelConfig]
    rhythm: SerializeAsAny[RhythmConfig]
    optim: OptimConfig = OptimConfig()
    engine: Literal["auto", "reference", "fused"] = "auto"
    device: Literal["auto", "cpu", "cuda"] = "auto"
    devices: PositiveInt = 1
    nodes: PositiveInt = 1
    precision: Literal["32-true", "bf16-mixed", "16-mixed"] = "32-true"
    workers: NonNegativeInt = 0
    """Processes that load data."""

    _given: frozenset[str] = PrivateAttr(frozenset())
    """The dotted keys that the user set. A preset may hold more than one run uses."""

    @property
    def side(self) -> str:
        """The run's name in a comparison."""
        return "control" if self.control else "rhythm"

    def refuse(self, key: str, reason: str) -> None:
        """Stop if the user set `key`, or anything below it, since it would do nothing for this `reason`."""
        if given := sorted(name for name in self._given if f"{name}.".startswith(f"{key}.")):
            raise RecipeError(f"{given[0]} would have no effect: {reason}")

    def refuse_other_layers(self, key: str, named: Sequence[int] | dict[int, Any], layers: Sequence[int]) -> None:
        """Stop if the user's `key` names a layer that is not among `layers`."""
        for index in sorted(set(named) - set(layers)):
            place = f"{key}.{index}" if isinstance(named, dict) else key
            self.refuse(place, f"it names layer {index}, and the layers are {list(layers)}")

    def refuse_idle_layers(self, key: str, table: dict[int, Any] | None, common: str, layers: Sequence[int]) -> None:
        """The same for a `table` by layer. Stop too if it leaves no layer to the user's `common` setting."""
        self.refuse_other_layers(key, table or {}, layers)
        if table and table.keys() >= set(layers):
            self.refuse(common, f"{key} covers every layer")
