"""Does `gate_model(net, x)` keep a model learning? Trains each model bare, with that one line, and bare but tuned.

`python -m studies.learning DATA [STUDY...]`. DATA holds `mnist/`, `speech_commands_v0.02/`, `hd_audio/`,
`ecg/QTDB_train.mat`, `series/FordA.npz`, `series/wisdm_watch_gyro.npz`, and the UCR archive's TSV files in `ucr/`.
"""

import argparse
import statistics
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import snn_rhythm as sr
from snn_rhythm.selection.survey import survey_by_example
from studies import data, models
from studies.models import Classifier, Listener


class Study(NamedTuple):
    model: Callable[[], nn.Module]
    load: Callable[[Path], data.Data]
    updates: int
    batch: int
    peak_rate: float
    logits: Callable[[Tensor], Tensor] = lambda y: y


class Treatment(NamedTuple):
    """What is done to a study's model."""

    is_gated: bool = False
    rate: float = 1
    """A factor on the learning rate."""
    gain: int = 1
    """For a bare model, on the weights to which `gate_model` would give one."""


TUNINGS = {"rate × 3": Treatment(rate=3), "rate / 3": Treatment(rate=1 / 3), "gain 4": Treatment(gain=4)}
SEEDS = range(3)


def spike_counts(spikes: Tensor) -> Tensor:
    return spikes.sum(0)


def _long_chain(*pool: nn.Module) -> nn.Module:
    return sr.Sequential(*models.long_chain(), *pool, batch_first=True)


def _ucr(name: str, classes: int, updates: int, **options: Callable[[int], nn.Module]) -> Study:
    return Study(partial(Classifier, 1, 64, 64, classes, **options), partial(data.ucr, name=name), updates, 32, 1e-2)


STUDIES = {
    "dense": Study(models.Dense, data.mnist, 430, 128, 1e-3, spike_counts),
    "rate-coded": Study(partial(models.Dense, rate_coded=True), data.mnist, 430, 128, 1e-3, spike_counts),
    "convolutional": Study(models.Convolutional, data.mnist, 430, 64, 5e-3, spike_counts),
    "norse": Study(models.NorseIntegrator, data.mnist, 430, 128, 2e-3),
    "batchnorm": Study(models.Normalised, data.mnist, 200, 64, 5e-3),
    "keywords": Study(partial(Classifier, 40, 128, 128, 10), data.keywords, 1760, 32, 3e-3),
    "digits": Study(partial(Classifier, 40, 128, 128, 20), data.heidelberg_digits, 1760, 64, 5e-3),
    "norse-digits": Study(partial(models.NorseListener, 40, 20), data.heidelberg_digits, 1000, 32, 5e-3),
    "wrist": Study(partial(Classifier, 3, 64, 64, 18), data.wrist, 800, 64, 5e-3),
    "wrist-recurrent": Study(partial(Classifier, 3, 64, 64, 18, neuron=models.recurrent), data.wrist, 400, 64, 5e-3),
    "wrist-counts": Study(partial(Listener, 3, 64, 64, 18, spikes=True), data.wrist, 800, 64, 2e-3, spike_counts),
    "heartbeats": _ucr("ECG5000", 5, 300, neuron=models.synaptic),
    "engine-noise": Study(partial(Classifier, 1, 64, 64, 2), data.engine_noise, 800, 64, 5e-3),
    "ecg-waves": Study(partial(Listener, 4, 64, 64, 6), data.ecg_waves, 150, 16, 1e-2, lambda y: y.permute(1, 2, 0)),
    "forecast": Study(models.Forecaster, data.mackey_glass, 400, 32, 5e-3),
    "psmnist": Study(lambda: _long_chain(sr.Pool("mean")), data.permuted_mnist, 3 * 215, 256, 2e-2),
    "psmnist-unpooled": Study(_long_chain, data.permuted_mnist, 3 * 215, 256, 2e-2, lambda y: y.mean(1)),
}


def score(study: Study, net: nn.Module, samples: data.Data, seed: int) -> float:
    """The validation accuracy or, for a forecast, R², in percent, after Adam with a one-cycle schedule."""
    x, labels = samples.x[~samples.held_out], samples.labels[~samples.held_out]
    loss = F.mse_loss if labels.is_floating_point() else F.cross_entropy
    optimizer = torch.optim.Adam(net.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, study.peak_rate, total_steps=study.updates)
    generator, needed = torch.Generator().manual_seed(seed), study.updates * study.batch
    order = torch.cat([torch.randperm(len(x), generator=generator) for _ in range(needed // len(x) + 1)])
    for batch in order[:needed].split(study.batch):
        optimizer.zero_grad()
        loss(study.logits(net(x[batch])), labels[batch]).backward()
        optimizer.step()
        schedule.step()
    net.eval()
    with torch.no_grad():
        outputs = torch.cat([study.logits(net(part)) for part in samples.x[samples.held_out].split(250)])
    truth = samples.labels[samples.held_out]
    if truth.is_floating_point():
        return 100 * (1 - F.mse_loss(outputs, truth) / truth.var()).item()
    return 100 * (outputs.argmax(1) == truth).float().mean().item()


def treated(study: Study, x: Tensor, treatment: Treatment, seed: int) -> nn.Module:
    torch.manual_seed(seed)
    net = study.model()
    if treatment.is_gated:
        sr.gate_model(net, x, seed=seed)
    elif treatment.gain != 1:  # The gains of a rhythm with that duty stay when its gates are opened.
        sr.gate_model(net, x, period=treatment.gain, duty=1 / treatment.gain)
        for rhythm in (part for part in net.modules() if isinstance(part, sr.Rhythm)):
            rhythm.open()
    return net


def report(study: Study, samples: data.Data, is_quick: bool) -> str:
    """The tuning is the best of `TUNINGS` and of none, on the first seed."""
    x, known = samples.x[:8], dict[tuple[Treatment, int], float]()

    def run(treatment: Treatment, seed: int) -> float:
        if (treatment, seed) not in known:
            net = sr.compile(treated(study, x, treatment, seed))  # The same results, sooner.
            known[treatment, seed] = score(
                study._replace(peak_rate=study.peak_rate * treatment.rate), net, samples, seed
            )
        return known[treatment, seed]

    def figure(treatment: Treatment) -> str:
        scores = [run(treatment, seed) for seed in SEEDS]
        return f"{statistics.mean(scores):.1f} ± {statistics.stdev(scores):.1f}"

    gated = treated(study, x, Treatment(is_gated=True), 0)
    line = f"duty {survey_by_example(gated, x).hidden_duty(gated):.2f}  gated {figure(Treatment(is_gated=True))}"
    if is_quick:
        return line
    tunings = {"as it is": Treatment(), **TUNINGS}
    best = max(tunings, key=lambda name: run(tunings[name], 0))
    return f"{line}  bare {figure(Treatment())}  tuned {figure(tunings[best])} ({best})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("studies", nargs="*", default=list(STUDIES))
    parser.add_argument("--only-gated", action="store_true", help="leave out the bare models, which take the longest")
    arguments = parser.parse_args()
    for name in arguments.studies:
        study = STUDIES[name]
        print(f"{name:18}{report(study, study.load(arguments.data), arguments.only_gated)}", flush=True)


if __name__ == "__main__":
    main()
