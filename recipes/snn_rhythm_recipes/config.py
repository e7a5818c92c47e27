"""Every setting of a run, typed."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from snn_rhythm import surrogates
from snn_rhythm.rules import Ranges

Fraction = Annotated[float, Field(ge=0, lt=1)]
Family = Literal["ffsnn", "srnn", "lsnn", "asrnn", "dh-sfnn", "dh-srnn", "alif", "dexat", "lif", "plif", "adlif", "gsn"]
Normal = tuple[PositiveFloat, NonNegativeFloat]
"""A mean and a standard deviation."""
_OrConstant = BeforeValidator(lambda value: (value, value) if isinstance(value, int | float) else value)


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class SurrogateConfig(Section):
    shape: Literal["rectangular", "triangular", "multi-gaussian"] = "rectangular"
    width: PositiveFloat = 1.0
    """The whole width of the rectangle or triangle, or twice the central Gaussian's deviation."""
    height: PositiveFloat = 1.0
    """A factor on the surrogate."""

    def build(self) -> surrogates.Surrogate:
        if self.shape == "rectangular":
            return surrogates.Rectangular(self.width, self.height)
        if self.shape == "triangular":
            return surrogates.Triangular(self.width / 2, self.height)
        return surrogates.MultiGaussian(sigma=self.width / 2, height=self.height / 2)


class LeakyConfig(Section):
    """For the families ffsnn, srnn, lif, plif and adlif."""

    beta: Annotated[float, Field(gt=0, lt=1)] = 0.9
    threshold: PositiveFloat = 0.3
    reset: Literal["zero", "subtract"] = "zero"


class AdaptiveConfig(Section):
    """For the families lsnn, asrnn, alif and dexat."""

    threshold: PositiveFloat = 0.01
    tau_mem: Normal = (20, 0)
    tau_adapt: Normal = (200, 0)
    layer_tau_adapt: dict[NonNegativeInt, Normal] = {}
    """Other values for single layers."""
    gains: list[NonNegativeFloat] = Field(default=[1.8], min_length=1)
    """Per layer; the last serves all further layers. 0 turns adaptation off."""


class DendriticConfig(Section):
    """For the families dh-sfnn and dh-srnn."""

    branches: PositiveInt = 8
    threshold: PositiveFloat = 1.0
    soma_logit: tuple[float, float] = (0, 4)
    branch_logit: tuple[float, float] = (0, 4)


class ModelConfig(Section):
    family: Family = "ffsnn"
    widths: list[PositiveInt] = Field(min_length=1)
    recurrent: list[NonNegativeInt] = [0]
    """In a recurrent family, the hidden layers that recur, counted from 0."""
    outputs: PositiveInt | None = None
    """Filled in from the data, for tasks whose classes depend on it."""
    dropout: Fraction = 0.0
    pooling: Literal["mean", "last", "softmax-sum"] = "mean"
    """How a classifier turns its outputs over time into logits."""
    surrogate: SurrogateConfig = SurrogateConfig()
    leaky: LeakyConfig = LeakyConfig()
    adaptive: AdaptiveConfig = AdaptiveConfig()
    dendritic: DendriticConfig = DendriticConfig()
    batch_norm: bool = False
    """For gsn, inside each neuron; for the others, after each linear map, over batch and time."""


class RhythmConfig(Section):
    rule: Literal["sample", "ramp", "pulse"] = "sample"
    period: Annotated[tuple[int, int], _OrConstant] = (10, 50)
    layer_periods: dict[NonNegativeInt, tuple[int, int]] | None = None
    """Other ranges for single layers, counted from 0."""
    duty: Annotated[tuple[float, float], _OrConstant] = (0.1, 0.1)
    phase: float = 1.0
    """Phases run from 0 up to this."""
    rounding: Literal["ceil", "round"] = "ceil"
    """For the ramp rule."""
    reset_on_wake: bool = False

    @model_validator(mode="after")
    def _check_ranges(self) -> Self:
        for period in (self.period, *(self.layer_periods or {}).values()):
            Ranges.checked(period, self.duty, self.phase)
        return self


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
    limit_batches: PositiveInt | None = None
    """Use only so many batches of each split, for a quick trial."""
    test: bool = True
    """Whether to score the test set at the end. Turn it off while tuning."""
    data_dir: Path | None = None
    data: dict[str, Any] = {}
    """The task's own options."""
    model: ModelConfig
    rhythm: RhythmConfig = RhythmConfig()
    optim: OptimConfig = OptimConfig()
    engine: Literal["auto", "reference", "fused"] = "auto"
    device: Literal["auto", "cpu", "cuda"] = "auto"
    devices: PositiveInt = 1
    nodes: PositiveInt = 1
    precision: Literal["32-true", "bf16-mixed", "16-mixed"] = "32-true"
    workers: NonNegativeInt = 0
    """Processes that load data."""
