"""The settings under `data` for the user's own data."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveFloat, PositiveInt

from snn_rhythm_recipes.config import Section
from snn_rhythm_recipes.data.events import TimeUnit

Kind = Literal["audio", "events", "arrays"]


def _as_names(value: Any) -> Any:
    names = value if isinstance(value, list | tuple) else [value]
    return [str(name) if isinstance(name, int | float) else name for name in names]


Names = Annotated[list[str], BeforeValidator(_as_names), Field(min_length=1)]
"""One column or several, by their headings or by their places from 0."""


class DataOptions(Section):
    kind: Kind | None = None
    """What the recordings are, if the guess is wrong."""
    validation: Annotated[float, Field(gt=0, le=0.45)] = 0.15
    test: Annotated[float, Field(ge=0, le=0.45)] = 0.15
    """The shares to hold out, where the data does not say."""
    step_ms: PositiveFloat | None = None
    """The duration of a frame of events."""
    time_unit: TimeUnit | None = None
    """That of the times in arrays of events, where it is not tonic's."""
    time_axis: Literal[0, 1] | None = None
    """1 for arrays of [channels, steps]."""
    max_steps: PositiveInt = 6000
    """A longer recording is refused."""
    standardize: bool | None = None
    """Give each feature zero mean and unit deviation. By default that is done to all but spikes and events."""
    lags: NonNegativeInt | None = None
    """With how many earlier steps each step of a signal is compared, at most."""
    augment: bool = True
    """Vary audio and event frames, and move a log's windows, at random in training."""
    allow_copies: bool = False
    """Whether equal files may lie in different splits, as synthetic ones can by chance."""
    match_case: bool = False
    """Whether labels that differ only in letter case are different classes."""

    target: Names | None = None
    """The columns to predict."""
    classes: bool | None = None
    """Whether numbers in the target are classes, and not values."""
    per_step: bool | None = None
    """Whether each step has a target of its own, and not each sample."""
    horizon: PositiveInt | None = None
    """Forecast so many steps ahead."""

    window: Annotated[int, Field(ge=2)] | None = None
    """The rows of a log that make one sample."""
    features: Names | None = None
    time: Names | None = None
    group: Names | None = None
    ignore: Names | None = None
    """The columns with each role, and those with none, where the guess is wrong."""
    gap: Annotated[float, Field(gt=1)] = 5.0
    """A step in time that is longer than so many usual ones is a gap."""
    decimal: Literal["point", "comma"] | None = None
    """The decimal mark of a table whose numbers do not show it."""

    @property
    def decimal_mark(self) -> str | None:
        return self.decimal and {"point": ".", "comma": ","}[self.decimal]
