"""The user's own recordings, events, arrays or tables."""

import statistics
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import snn_rhythm as sr
from snn_rhythm.selection.model_gating import NoRhythmWarning
from snn_rhythm_recipes.config import AutoRule, Config, LayerRule
from snn_rhythm_recipes.data.splits import Batch, Split
from snn_rhythm_recipes.errors import RecipeError
from snn_rhythm_recipes.models.families import OwnModule
from snn_rhythm_recipes.own_data import encodings
from snn_rhythm_recipes.own_data.batches import Moments, Recordings
from snn_rhythm_recipes.own_data.differences import Differences
from snn_rhythm_recipes.own_data.holdout import divide, settle_classes
from snn_rhythm_recipes.own_data.idle_options import refuse_idle_options
from snn_rhythm_recipes.own_data.networks import FamilyNetwork
from snn_rhythm_recipes.own_data.options import DataOptions
from snn_rhythm_recipes.own_data.own_module import OwnNetwork, construct
from snn_rhythm_recipes.own_data.predictions import Predictor
from snn_rhythm_recipes.own_data.reading import as_samples, list_data
from snn_rhythm_recipes.own_data.targets import NO_LABEL, Target
from snn_rhythm_recipes.support.progress import progress
from snn_rhythm_recipes.task import Answers, Scores, Task

_EXAMPLES, _MEASURED = 8, 256
_SHORTEST_EPOCH, _EPOCHS_PER_PASS = 1024, 4


class OwnData(Task):
    """Your own audio, events, arrays or tables, with classes, values or a forecast as the target."""

    families = (*Task.families, "plif", "adlif", "module")
    fits_rhythm = True
    layout = (
        "The folder must hold a folder of recordings for each class, possibly within train/, validation/ and test/; "
        "a CSV file with the columns file and label, and possibly split and group; or tables of signals."
    )
    Options = DataOptions

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self._notes: list[str] = []
        self._steps, self._commonest = (0, 0), 0
        self._example: Batch | None = None
        self._has_own_rhythms = False

    @classmethod
    def check_settings(cls, config: Config) -> None:
        super().check_settings(config)
        if isinstance(config.model, OwnModule):
            config.refuse("rhythm.layer_periods", "your module's layers have no numbers")
            for key in ("rhythm.hidden_gain", "rhythm.readout_gain", "rhythm.spacing"):
                config.refuse(key, "it is for the bundled families")
            if config.rhythm.rule not in ("auto", "sample"):
                raise RecipeError("rhythm.rule: your own module takes auto or sample")

    @property
    def encoding(self) -> encodings.Encoding:
        return encodings.restored(self.facts["encoding"])

    @property
    def target(self) -> Target:
        return Target.model_validate(self.facts.get("target", {}))

    @property
    def metric(self) -> str:  # type: ignore[override]
        return self.target.metric

    @property
    def higher_is_better(self) -> bool:  # type: ignore[override]
        return self.target.kind == "classes"

    @property
    def baseline(self) -> str:
        return self.target.baseline

    @property
    def part_gated_by_weights(self) -> str | None:
        if isinstance(self.config.model, OwnModule):
            return None if self._has_own_rhythms else "module"
        return "net" if isinstance(self.config.rhythm, AutoRule) else None

    def load(self, folder: Path) -> dict[str, Split]:
        known = self.encoding if "encoding" in self.facts else None
        options = self.options if known is None else self._options_of_the_run(known)
        found = list_data(folder, self.supplied.datasets, options)
        inventory, encoding = as_samples(found, options, known)
        target = inventory.target if known is None else self.target
        if str(inventory.target) != str(target):
            raise RecipeError(f"the data has {inventory.target}, and the run gives {target}")
        self._notes = inventory.notes
        self.labels = settle_classes(inventory, options.match_case) if target.kind == "classes" else []
        if target.kind == "classes" and len(self.labels) < 2:
            raise RecipeError(f"at least two classes are needed, and the data has {self.labels}. {self.layout}")
        refuse_idle_options(self.config, found, encoding, target)
        # A user's module may take one length only, or run each length apart.
        may_stretch = not isinstance(self.config.model, OwnModule)
        splits = {
            name: Recordings(
                part, self.labels, encoding, target, inventory.codes, name == "train" and options.augment, may_stretch
            )
            for name, part in divide(inventory, options.validation, options.test, options.allow_copies).items()
        }
        if encoding.kind == "tables" or target.horizon:  # These hold anything from a dozen samples to millions.
            splits["train"].epoch_size = max(_SHORTEST_EPOCH, len(splits["train"]) // _EPOCHS_PER_PASS)
        lengths = self._read_all(splits, is_new=known is None)
        self._steps, usual = (min(lengths), max(lengths)), statistics.median_low(lengths)
        # The rhythm is fitted to a few training samples of the usual length.
        plain = Recordings(splits["train"].samples, self.labels, encoding, target, inventory.codes)
        nearest = np.argsort(np.abs(np.subtract(lengths, usual)), kind="stable")[:_EXAMPLES]
        self._example = _cut_to(usual, plain.batch(nearest, np.random.default_rng(0)), target)
        if known is None:
            self.facts |= {"encoding": encoding.model_dump(mode="json"), "target": target.model_dump(mode="json")}
            self.facts["lags"] = self._lags(plain, usual)
        return dict(splits)

    def encode(self, path: Path) -> np.ndarray:
        return self.encoding(path)

    def predictions(self, model: nn.Module, file: str) -> Iterator[Any]:
        return Predictor(model, self.encoding, self.target, self.labels, self.options.gap)(file)

    def input_encoding(self) -> dict[str, Any]:
        return self.encoding.exported()

    def output_encoding(self) -> dict[str, Any]:
        return self.target.exported()

    def build_model(self) -> nn.Module:
        """[T, B, ...] and optionally lengths [B], to [B, outputs] or [T, B, outputs].

        It carries `labels`, `encode` and `decode`. Without data it is left bare, for its weights to gate.
        """
        config, shape, target = self.config, self.encoding.shape, self.target
        outputs = len(self.labels) or len(target.mean)
        model: Any
        if isinstance(config.model, OwnModule):
            model = self._own_network(config.model, shape, outputs)
        else:
            model = FamilyNetwork(config, shape, outputs, target, self.facts.get("lags"))
            if isinstance(config.rhythm, AutoRule):
                self._gate(model.net, model)
        model.labels, model.encode, model.decode = self.labels, self.encoding, target.decoded
        return model

    def compare_rhythms(self, model: Any, score: Callable[[nn.Module], float], quiet: bool) -> sr.Comparison | None:
        rule, name = self.config.rhythm, self.part_gated_by_weights
        is_open = isinstance(rule, AutoRule) and rule.compare and not (rule.period or rule.duty)
        if not is_open or self.config.control or name is None:
            return None
        own = getattr(model, name)

        def score_in_place(candidate: nn.Module) -> float:
            setattr(model, name, sr.compile(candidate, engine=self.config.engine))
            try:
                return score(model)
            finally:
                setattr(model, name, own)

        example, options = self._gate_arguments(model)
        trial = sr.compare(own, example, score_in_place, progress=not quiet, **options)
        sr.load_state_dict(own, trial.best.state_dict())
        return trial

    def unpadded(self, batch: Batch) -> Batch:
        """The longer half of the samples, cut to the median length."""
        (x, truth, lengths), usual = batch, int(batch[2].median())
        return _cut_to(usual, (x[:, lengths >= usual], truth[lengths >= usual], lengths[lengths >= usual]), self.target)

    def logits(self, model: nn.Module, batch: Batch) -> Tensor:
        return model(batch[0], batch[2])

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        return self.target.loss(self.logits(model, batch), batch[1], self.config.optim.label_smoothing)

    def score(self, model: nn.Module, batch: Batch) -> Scores:
        return self.target.score(self.logits(model, batch), batch[1])

    def score_baseline(self, batch: Batch) -> Scores:
        target = self.target
        outputs = torch.zeros(*batch[0].shape[1 - target.per_step : 2], len(self.labels) or len(target.mean))
        outputs[..., self._commonest] = target.kind == "classes"
        return target.score(outputs, batch[1])

    def summarise(self, means: dict[str, float]) -> dict[str, float]:
        return self.target.summarise(means)

    def answers(self, model: nn.Module, batch: Batch) -> Answers:
        """Of several values, the first. Of a forecast, that at its horizon."""
        target = self.target
        outputs, truth = target.counted(self.logits(model, batch), batch[1])
        if target.kind == "classes":
            return Answers(outputs.argmax(dim=1).numpy(), truth.numpy())
        at, name, last = len(target.mean) - len(target.names), target.names[0], np.zeros(1)
        if target.horizon:
            (place, *_), encoding = self.encoding.places_of(target.names), self.encoding
            last = target.counted(batch[0], batch[1])[0][:, place].double().numpy()
            last = last * encoding.deviation[place] + encoding.mean[place] if encoding.mean else last
            name = f"{name}, {target.horizon} ahead"
        return Answers(
            last + target.decoded(outputs)[:, at], last + target.decoded(truth)[:, at], name, target.per_step
        )

    def describe(self, model: Any, splits: dict[str, Split]) -> str:
        names = ", ".join(self.labels[:12]) + ", ..." * (len(self.labels) > 12)
        settings, weights = self.config.model, sum(weight.numel() for weight in model.parameters())
        front = "two convolutions and " * encodings.has_frames(self.encoding.shape)
        network = settings.name if isinstance(settings, OwnModule) else f"{front}{settings.family} {settings.widths}"
        if lags := self.facts.get("lags"):
            network += f" on differences over {len(lags['lags'])} lags of up to {lags['lags'][-1]} steps"
        notes = [*self._notes]
        is_apart = isinstance(model, OwnNetwork) and not (model.takes_lengths or model.is_causal)
        if is_apart and self._steps[0] < self._steps[1]:
            notes.append(
                f"{network} runs each length apart, which is slow; outputs for each step, or `lengths`, avoid that"
            )
        rhythms = [part for part in model.modules() if isinstance(part, sr.Rhythm)]
        if not self.config.control and all(rhythm.is_always_on for rhythm in rhythms):
            notes.append("no layer has a rhythm; rhythm.duty=0.5 would give them one")
        return "\n".join(
            [
                *(f"Note: {note}" for note in notes),
                f"Target: {self.target}",
                *[f"Classes: {len(self.labels)} ({names})"] * bool(self.labels),
                "Samples: " + ", ".join(f"{len(split)} {name}" for name, split in splits.items()),
                f"Encoding: {self.encoding}{', standardised' * bool(self.encoding.mean)}",
                "Steps: {} to {}".format(*self._steps),
                f"Network: {network}, {weights:,} parameters",
                f"Rhythm:\n{sr.summary(model)}",
            ]
        )

    def _options_of_the_run(self, encoding: encodings.Encoding) -> DataOptions:
        """With what the run found out at its start, so that other data is not guessed at anew."""
        found = {"per_step": self.target.per_step, "window": encoding.window}
        found["time_axis"] = getattr(encoding, "time_axis", 0)
        if self.target.kind == "values" or "target" not in self.facts:  # Format 2 has only classes.
            found["classes"] = self.target.kind == "classes"
        return self.options.model_copy(update=found)

    def _read_all(self, splits: dict[str, Recordings], is_new: bool) -> list[int]:
        """Meets any bad file before training does, and measures the training set. Gives that set's lengths."""
        encoding, target, wanted = splits["train"].encoding, splits["train"].target, self.options.standardize
        is_measured = is_new and (encoding.kind != "events" if wanted is None else wanted)
        inputs, values, classes, lengths = Moments(), Moments(), Counter[int](), []
        for name, split in splits.items():
            for sample in progress(split.samples, f"reading {name}"):
                x, y = split.read(sample)
                if name != "train":
                    continue
                lengths.append(len(x))
                if is_measured:
                    inputs.add(x)
                if target.kind == "classes":
                    classes.update(y[y != NO_LABEL].tolist())
                else:
                    values.add(np.atleast_2d(y))
        if max(lengths) == 1:
            raise RecipeError(f"every sample has a single step, of {encoding}; the first axis must be time")
        if is_measured and (wanted or not inputs.are_spikes):
            encoding.mean, encoding.deviation = tuple(inputs.mean.tolist()), tuple(inputs.deviation.tolist())
        if is_new and target.kind == "values":
            mean = values.mean * (not target.horizon)  # So that an output of zero is the last value.
            target.mean, target.deviation = tuple(mean.tolist()), tuple(values.deviation.tolist())
        self._commonest = max(classes, key=classes.__getitem__, default=0)
        return lengths

    def _lags(self, train: Recordings, steps: int) -> dict[str, list] | None:
        encoding, count = train.encoding, self.options.lags
        is_signal = isinstance(encoding, encodings.ArrayEncoding) and len(encoding.shape) == 1
        if not is_signal or isinstance(self.config.model, OwnModule):
            self.config.refuse("data.lags", "only a bundled family's network takes them, of a table or a plain array")
            return None
        if count is None and not encoding.mean:
            return None
        some = train.samples[:: -(-len(train) // _MEASURED)]
        inputs = (torch.from_numpy(encoding.standardised(train.read(sample)[0])) for sample in some)
        return Differences.suited_to(inputs, encoding.shape[0], steps, count)

    def _own_network(self, settings: OwnModule, shape: tuple[int, ...], outputs: int) -> nn.Module:
        if self.supplied.module is None:
            name = settings.name or "CLASS"
            raise RecipeError(
                f"this needs your own code, which is run only if you name it: --model FILE.py:{name}, "
                "or code= in Python. A run that was begun from a file keeps a copy of it as model.py."
            )
        model = OwnNetwork(construct(self.supplied.module, settings, shape, outputs), settings, outputs, self.target)
        if self._example is not None:
            self.facts["causal"] = model.try_out(self._example[0], self.config)
        model.is_causal = self.facts["causal"]
        self._has_own_rhythms = any(isinstance(part, sr.Gated) for part in model.modules()) and not self.config.control
        if self._has_own_rhythms:
            if self.config.rhythm.rule != "auto":
                raise RecipeError(f"rhythm.rule would have no effect: {settings.name} has rhythms of its own")
            self.config.refuse("rhythm", f"{settings.name} has rhythms of its own")
        else:
            self._gate(sr.ungate(model.module), model)
        sr.reset(model)
        model.module = sr.compile(model.module, engine=self.config.engine)
        return model

    def _gate_arguments(self, model: Any) -> tuple[tuple[Tensor, ...], dict[str, Any]]:
        """The example and the options that `gate_model` and `compare` share. Only the `auto` rule has a gain."""
        assert self._example is not None
        rule, device = self.config.rhythm, next(model.parameters()).device
        x, truth = (part.to(device) for part in self._example[:2])
        options = {"target": truth, "seed": self.config.seed, "reset_on_wake": rule.reset_on_wake}
        return model.arguments(x), options | {"gain": isinstance(rule, AutoRule) and rule.gain is not False}

    def _gate(self, net: nn.Module, model: nn.Module) -> None:
        """By the user's settings, and otherwise by `gate_model`'s rule."""
        if self._example is None:
            return
        rule, (example, options) = self.config.rhythm, self._gate_arguments(model)
        given = rule.model_dump(include={"period", "duty", "phase"}, exclude_none=True)
        if isinstance(rule, LayerRule):
            given["phase"] = (0, given["phase"])
        try:
            with warnings.catch_warnings(action="ignore", category=NoRhythmWarning):  # `describe` says so.
                sr.gate_model(net, example, **given, **options)
        except (ValueError, AttributeError, sr.UnsupportedNeuronError) as error:
            raise RecipeError(f"cannot give the network a rhythm: {error}") from error
        if self.config.control:
            gated = [part for part in net.modules() if isinstance(part, sr.Gated)]
            sr.ungate(net)
            for neuron in gated:
                sr.gate(neuron, sr.Rhythm.always_on(), reset_on_wake=rule.reset_on_wake)


def _cut_to(steps: int, batch: Batch, target: Target) -> Batch:
    x, truth, lengths = batch
    return x[:steps], truth[:, :steps] if target.per_step else truth, lengths.clamp(max=steps)
