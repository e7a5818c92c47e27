"""The loss and the measures of the Intel N-DNS Challenge. Audio is [samples, B]."""

import torch
from torch import Tensor
from torch.nn import functional as F
from torchmetrics.functional.audio import scale_invariant_signal_noise_ratio

from snn_rhythm_recipes.data.audio import RATE
from snn_rhythm_recipes.enhancement.network import HOP, Block
from snn_rhythm_recipes.errors import naming_missing_extra

_NEURON_OPERATION_COST = 10


def si_snr(estimate: Tensor, clean: Tensor) -> Tensor:
    """In dB, [B]."""
    return scale_invariant_signal_noise_ratio(estimate.T, clean.T)


def enhancement_loss(estimate: Tensor, clean: Tensor, si_snr_weight: float) -> Tensor:
    window = torch.hann_window(2048, device=clean.device)
    a, b = (
        torch.stft(x.T, 2048, 512, window=window, pad_mode="constant", return_complex=True) for x in (estimate, clean)
    )
    spectral = F.l1_loss(a.real, b.real) + F.l1_loss(a.imag, b.imag) + F.l1_loss(a.abs(), b.abs())
    return spectral + si_snr_weight * (100 - si_snr(estimate, clean).mean())


def power_proxy(blocks: list[Block]) -> float:
    """Operations per second in the blocks' last call, as the authors count them.

    They leave out real-valued inputs and the rhythm, and count each sub-band model once, however often it runs.
    """
    per_frame = 0.0
    for block in blocks:
        widths = block.widths
        per_frame += sum(
            float(rate) * widths[k] * (widths[k] + widths[k + 1]) for k, rate in enumerate(block.firing_rates, 1)
        )
        per_frame += _NEURON_OPERATION_COST * sum(widths)
    return per_frame * RATE / HOP


def dnsmos(estimate: Tensor) -> dict[str, float]:
    """Predicted opinion scores, summed over the batch: overall, of the speech and of the background."""
    with naming_missing_extra("dnsmos"):
        from speechmos.dnsmos import run

    scores = [run(clip, RATE) for clip in estimate.clamp(-1, 1).T.cpu().numpy()]
    names = {"dnsmos_ovr": "ovrl_mos", "dnsmos_sig": "sig_mos", "dnsmos_bak": "bak_mos"}
    return {name: sum(float(score[key]) for score in scores) for name, key in names.items()}
