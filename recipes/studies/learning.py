"""Does `gate_model(net, x)` keep a model learning? Trains each model with and without that one line.

`python -m studies.learning DATA [STUDY...]`, where DATA holds `mnist/`, `speech_commands_v0.02/` and `hd_audio/`.
"""

import argparse
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import snn_rhythm as sr
from snn_rhythm.selection.survey import survey_by_example
from studies import data, models


class Study(NamedTuple):
    model: Callable[[], nn.Module]
    load: Callable[[Path], data.Data]
    updates: int
    batch: int
    peak_rate: float
    logits: Callable[[Tensor], Tensor] = lambda y: y


def spike_counts(spikes: Tensor) -> Tensor:
    return spikes.sum(0)


def _long_chain() -> nn.Module:
    return sr.Sequential(*models.long_chain(), sr.Pool("mean"), batch_first=True)


STUDIES = {
    "dense": Study(models.Dense, data.mnist, 430, 128, 1e-3, spike_counts),
    "rate-coded": Study(lambda: models.Dense(rate_coded=True), data.mnist, 430, 128, 1e-3, spike_counts),
    "convolutional": Study(models.Convolutional, data.mnist, 430, 64, 5e-3, spike_counts),
    "norse": Study(models.NorseIntegrator, data.mnist, 430, 128, 2e-3),
    "keywords": Study(lambda: models.Listener(10), data.keywords, 1760, 32, 3e-3),
    "digits": Study(lambda: models.Listener(20), data.heidelberg_digits, 1760, 64, 5e-3),
    "psmnist": Study(_long_chain, data.permuted_mnist, 3 * 215, 256, 2e-2),
}


def accuracy(study: Study, net: nn.Module, samples: data.Data, seed: int) -> float:
    """On the validation set, in percent, after Adam with a one-cycle schedule."""
    x, labels = samples.x[~samples.held_out], samples.labels[~samples.held_out]
    optimizer = torch.optim.Adam(net.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, study.peak_rate, total_steps=study.updates)
    generator, needed = torch.Generator().manual_seed(seed), study.updates * study.batch
    order = torch.cat([torch.randperm(len(x), generator=generator) for _ in range(needed // len(x) + 1)])
    for batch in order[:needed].split(study.batch):
        optimizer.zero_grad()
        F.cross_entropy(study.logits(net(x[batch])), labels[batch]).backward()
        optimizer.step()
        schedule.step()
    with torch.no_grad():
        guesses = torch.cat([study.logits(net(part)).argmax(1) for part in samples.x[samples.held_out].split(250)])
    return 100 * (guesses == samples.labels[samples.held_out]).float().mean().item()


def hidden_duty(net: nn.Module, x: Tensor) -> float:
    """The mean over all hidden neurons."""
    return survey_by_example(net, x).hidden_duty(net)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("studies", nargs="*", default=list(STUDIES))
    arguments = parser.parse_args()
    for name in arguments.studies:
        study = STUDIES[name]
        samples = study.load(arguments.data)
        for gated in (False, True):
            scores, duties = [], []
            for seed in range(3):
                torch.manual_seed(seed)
                net = study.model()
                if gated:
                    sr.gate_model(net, samples.x[:8], seed=seed)
                duties.append(hidden_duty(net, samples.x[:8]) if gated else 1.0)
                scores.append(accuracy(study, sr.compile(net), samples, seed))  # The same results, sooner.
            spread, duty = statistics.stdev(scores), statistics.mean(duties)
            print(f"{name:20} duty {duty:.2f}  {statistics.mean(scores):.1f} ± {spread:.1f}", flush=True)


if __name__ == "__main__":
    main()
