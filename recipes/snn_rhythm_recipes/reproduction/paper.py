"""What the paper trained, and the scores that are known of it. Accuracies are fractions."""

from typing import NamedTuple

NOTE = (
    "Table 1 of Yan et al. (2025), as a public literature note of 2026-10-27 quotes it from PMC12484961. "
    "We have not seen that table. Its dendritic networks' scores without a rhythm are from Zheng et al. (2024)."
)
CHECKPOINTS = (
    "The authors' checkpoints, in github.com/YinsongYan/Rhythm-SNN. "
    "The gated one has periods of 10 to 100 in every layer."
)
SCOREBOARD = "The scoreboard of Intel's N-DNS challenge, in github.com/YinsongYan/Rhythm-SNN."


class Published(NamedTuple):
    rhythm: float | None = None
    control: float | None = None
    source: str = ""


class Experiment(NamedTuple):
    """One task of the paper."""

    families: dict[str, Published]
    samples: int = 0
    """The fewest that the whole dataset has. No score on fewer is set beside a published one."""
    measure: str | None = None
    """The authors', where that is not the task's own metric."""


_UNKNOWN = Published()

EXPERIMENTS = {
    "smnist": Experiment(
        {
            "ffsnn": Published(0.9643, 0.5924, NOTE),
            "srnn": _UNKNOWN,
            "asrnn": _UNKNOWN,
            "dh-srnn": Published(0.9900, 0.989, NOTE),
        },
        samples=70_000,
    ),
    "psmnist": Experiment(
        {
            "ffsnn": Published(0.9501, 0.4296, NOTE),
            "srnn": _UNKNOWN,
            "lsnn": _UNKNOWN,
            "asrnn": Published(0.9693, 0.8877, CHECKPOINTS),
            "dh-srnn": Published(0.9673, 0.9452, NOTE),
        },
        samples=70_000,
    ),
    "shd": Experiment({"dh-sfnn": _UNKNOWN}),
    "ecg": Experiment(
        {
            "ffsnn": Published(None, 0.5599, NOTE),
            "srnn": _UNKNOWN,
            "lsnn": _UNKNOWN,
            "asrnn": _UNKNOWN,
            "dh-srnn": Published(0.8743, None, NOTE),
        },
        samples=759,
        measure="authors_accuracy",
    ),
    "gsc": Experiment({"dh-sfnn": Published(0.9447, 0.9405, NOTE)}, samples=105_829),
    "voxceleb1": Experiment(dict.fromkeys(["lif", "plif", "adlif"], _UNKNOWN)),
    "ptb": Experiment({"ffsnn": _UNKNOWN, "plif": Published(114.73, 128.69, NOTE), "asrnn": _UNKNOWN}, samples=5_400),
    "dvs-gesture": Experiment(dict.fromkeys(["srnn", "asrnn"], _UNKNOWN)),
    "store-recall": Experiment(dict.fromkeys(["alif", "dexat"], _UNKNOWN)),
    "ndns": Experiment({"gsn": Published(None, 14.71, SCOREBOARD)}, samples=60_000),
}
