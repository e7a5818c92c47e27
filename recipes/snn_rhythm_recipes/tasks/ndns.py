"""Speech enhancement, after the Intel Neuromorphic Deep Noise Suppression Challenge."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor, nn

from snn_rhythm_recipes.config import Config, Section
from snn_rhythm_recipes.data.audio import RATE
from snn_rhythm_recipes.data.files import find, search, unwrapped
from snn_rhythm_recipes.data.splits import Batch, Split
from snn_rhythm_recipes.enhancement import measures, pairs
from snn_rhythm_recipes.enhancement.network import Denoiser
from snn_rhythm_recipes.errors import RecipeError
from snn_rhythm_recipes.task import Scores, Task


class NoiseSuppression(Task):
    """Removing noise from speech."""

    metric = "si_snr"
    families = ("gsn",)
    layout = (
        "The folder must hold Intel N-DNS's training and validation folders, each with noisy/ and clean/ "
        "(https://github.com/IntelLabs/IntelNeuromorphicDNSChallenge); or clean/ and noise/, to be mixed."
    )

    class Options(Section):
        seconds: PositiveFloat = 6.0
        """Of a training crop, and of every mixture."""
        clean: Path | None = None
        noise: Path | None = None
        """Folders to mix, absolute or within the data folder, if they are not its clean/ and noise/."""
        mixtures: PositiveInt = 2048
        """Fresh ones per epoch."""
        test: Path | None = None
        """Intel's test set, absolute or within the data folder, if it lies elsewhere or there are several."""
        validation_clips: PositiveInt | None = 200
        """A fixed sample of Intel's validation set, which has 60,000 clips. None takes them all."""
        si_snr_weight: NonNegativeFloat = 0.001
        dnsmos: bool = False
        """Also predict listeners' scores, which is slow and needs the `dnsmos` extra."""

    @classmethod
    def check_settings(cls, config: Config) -> None:
        super().check_settings(config)
        for key in (
            "model.pooling",
            "model.dropout",
            "rhythm.hidden_gain",
            "rhythm.readout_gain",
            "optim.label_smoothing",
        ):
            config.refuse(key, "the denoiser has none")
        if len(config.model.widths) > 2:
            config.refuse("model.widths", "the denoiser has two, the full band's and the sub-bands'")

    @classmethod
    def hidden_layers(cls, config: Config) -> Sequence[int]:
        return range(8)  # Two in each of the four models.

    def load(self, folder: Path) -> dict[str, Split]:
        options = self.options
        if options.dnsmos:
            measures.dnsmos(torch.zeros(RATE, 0))  # A missing extra should stop the run before it trains.
        if not (options.clean or options.noise) and search(folder, "train*", "valid*", wanted=pairs.is_recorded_set):
            self.config.refuse("data.mixtures", f"{folder} holds recorded pairs, which are not mixed")
            if options.test and not pairs.is_recorded_set(folder / options.test):
                raise RecipeError(f"data.test: there is no noisy/ in {folder / options.test}")
            test = options.test and folder / options.test
            return pairs.recorded_splits(folder, test, options.seconds, options.validation_clips)
        for key in ("data.test", "data.validation_clips"):
            self.config.refuse(key, "mixtures are split by speaker")
        clean, noise = (
            unwrapped(folder / own if own else find(folder, name, wanted=Path.is_dir))
            for own, name in [(options.clean, "clean"), (options.noise, "noise")]
        )
        return pairs.mixed_splits(clean, noise, options.seconds, options.mixtures)

    def build_model(self) -> nn.Module:
        return Denoiser(self.config)

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        return measures.enhancement_loss(model(batch[0]), batch[1], self.options.si_snr_weight)

    def score(self, model: Any, batch: Batch) -> Scores:
        (noisy, clean), estimate = batch, model(batch[0])
        count, si_snr = noisy.shape[1], measures.si_snr(estimate, clean).sum()
        totals: dict[str, Tensor | float] = {
            "si_snr": si_snr,
            "si_snr_improvement": si_snr - measures.si_snr(noisy, clean).sum(),
            "power_proxy": measures.power_proxy(list(model.blocks)) * count,
            **(measures.dnsmos(estimate) if self.options.dnsmos else {}),
        }
        return {name: (total, count) for name, total in totals.items()}
