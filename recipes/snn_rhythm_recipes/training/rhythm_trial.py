"""The short trainings by which a run picks its rhythm, or none."""

import itertools

import torch
from torch import nn

import snn_rhythm as sr
from snn_rhythm.gating.gain import gains_of
from snn_rhythm_recipes.data.splits import Split, batches_per_epoch, loader
from snn_rhythm_recipes.errors import DivergedError
from snn_rhythm_recipes.support.seeding import seed_all
from snn_rhythm_recipes.task import Task
from snn_rhythm_recipes.training.evaluation import mean_scores
from snn_rhythm_recipes.training.optimization import build_optimizer, build_schedule

_SHARE, _FEWEST_SAMPLES = 30, 800
"""Each of at most six candidates gets a thirtieth of the run's updates, unless those would show it too few samples."""
_HASTE = 8
"""A gain speeds up the first updates, and would win a short trial by that alone. So each candidate's learning rate is
raised until the rate and its largest gain together come to this factor."""
_DOUBT = 2
"""The mean loss of n samples is uncertain by about 1 / √n of itself. A sparse rhythm must win by twice that."""


def try_rhythms(task: Task, splits: dict[str, Split], model: nn.Module, quiet: bool) -> sr.Comparison | None:
    """Gates `model` like the candidate that has the lowest validation loss, or nearly so at less cost.

    The budget is counted in updates and not in seconds, so that a run can be repeated.
    """
    config, device = task.config, next(model.parameters()).device
    updates = batches_per_epoch(splits["train"], config, 1) * config.epochs // _SHARE
    if updates * config.batch_size < _FEWEST_SAMPLES:
        return None

    def score(candidate: nn.Module) -> float:
        seed_all(config.seed)
        optimizer = build_optimizer(candidate.train(), config)
        gain = max((float(each.max()) for each in gains_of(candidate).values()), default=1)
        for group in optimizer.param_groups:
            group["lr"] *= max(1, _HASTE / gain)
        schedule = build_schedule(optimizer, config.model_copy(update={"epochs": 1}), updates, lambda: 0)
        batches = itertools.chain.from_iterable(loader(splits["train"], config, epoch) for epoch in itertools.count())
        for step, batch in enumerate(itertools.islice(batches, updates)):
            if step:
                schedule.step()
            optimizer.zero_grad()
            task.loss(candidate, tuple(part.to(device) for part in batch)).backward()
            if config.optim.clip_norm is not None:
                nn.utils.clip_grad_norm_(candidate.parameters(), config.optim.clip_norm)
            optimizer.step()
        candidate.eval()
        shuffled = itertools.islice(loader(splits["validation"], config, 0), updates)
        with torch.no_grad():
            loss = mean_scores(task, lambda batch: task.score(candidate, batch), shuffled, device)["loss"]
        duty = min((part.mean_duty for part in candidate.modules() if isinstance(part, sr.Rhythm)), default=1)
        samples = min(len(splits["validation"]), updates * config.batch_size)
        return -loss * (1 + _DOUBT * (1 - duty) / samples**0.5)

    try:
        return task.compare_rhythms(model, score, quiet)
    except RuntimeError as error:
        raise DivergedError(f"the trial of rhythms failed, as {error}") from error
