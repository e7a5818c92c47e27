"""`snn-rhythm export`: one step of a run's network as an ONNX file that describes itself."""

import copy
import json
import logging
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch
from torch import Tensor, nn

import snn_rhythm as sr
from snn_rhythm.frontends.compiling import uncompiled
from snn_rhythm_recipes.errors import RecipeError
from snn_rhythm_recipes.models import Classifier
from snn_rhythm_recipes.own_data.differences import Differences, DifferencesStep
from snn_rhythm_recipes.own_data.own_module import OwnNetwork
from snn_rhythm_recipes.training.evaluation import open_model
from snn_rhythm_recipes.training.run_folder import RunFolder, write_bytes

_STEPS, _SAMPLES, _TOLERANCE = 60, 7, 1e-3
_LEAST_AGREEING = 5
"""Of the samples. In the others, rounding may have put a potential on the other side of its threshold."""


def export_run(run: Path, out: Path, code: Any = None) -> str:
    """Writes `out` only if ONNX Runtime gives the run's own results from it. Returns what to tell the user."""
    if out.suffix.lower() != ".onnx":  # So that a slip cannot overwrite a file of the run.
        raise RecipeError(f"the file to write must end in .onnx, got {out}")
    task, model = open_model(RunFolder(run), code)
    encoding = task.input_encoding()
    order = getattr(model, "order", None)
    x = _trial_input(encoding, _STEPS if order is None else len(order))
    try:
        step = _step_of(model, x)
        exported = to_onnx(step, x[0])
    except sr.NotFusableError as error:
        raise RecipeError(f"{run} cannot be exported: {error}") from error
    about = {
        "task": task.config.task,
        "labels": list(task.labels or task.classes),
        "encoding": encoding | ({} if order is None else {"order": order.tolist()}),
    }
    if output := task.output_encoding():
        about["target"] = output
    for key, value in about.items():
        exported.metadata_props.add(key=key, value=json.dumps(value))

    agreeing = _agreeing_samples(model, x, Runtime(exported).run((x if order is None else x[order]).numpy()))
    verdict = f"ONNX Runtime gives the run's results for {agreeing} of {_SAMPLES} random inputs of {len(x)} steps"
    if agreeing < _LEAST_AGREEING:
        raise RecipeError(f"nothing was written: {verdict}")
    out.parent.mkdir(parents=True, exist_ok=True)
    write_bytes(out, exported.SerializeToString())
    return f"Wrote {out}. {verdict}."


@torch.no_grad()
def _agreeing_samples(model: nn.Module, x: Tensor, outputs: list[np.ndarray]) -> int:
    expected, found = model(x), torch.from_numpy(np.stack(outputs))
    errors = (found - expected).abs().amax(0) if expected.ndim == 3 else (found[-1] - expected).abs()
    return int((errors.amax(1) <= _TOLERANCE * expected.abs().max().clamp(min=1)).sum())


def _trial_input(encoding: dict[str, Any], steps: int) -> Tensor:
    generator, shape = torch.Generator().manual_seed(0), (steps, _SAMPLES, *encoding["shape"])
    if "tokens" in encoding:
        return torch.randint(encoding["tokens"], shape, generator=generator)
    return torch.randn(shape, generator=generator) + 0.5


def _step_of(model: nn.Module, x: Tensor) -> Any:
    if isinstance(model, OwnNetwork):
        with torch.no_grad():
            is_pooled = model.pool is not None and model.outputs(x).ndim == 3
        return _Steps(sr.Step(_OwnOutputs(model)), *([sr.Step(model.pool)] if is_pooled and model.pool else []))
    if not isinstance(model, Classifier):
        return sr.Step(model)
    front = getattr(model, "differences", None)
    before = [DifferencesStep(front)] if isinstance(front, Differences) else []
    after = [] if model.late_pool is None else [_Restarted(sr.Step(model.late_pool), model.skip)]
    return _Steps(*before, sr.Step(model.net), *after)


class _OwnOutputs(nn.Module):
    def __init__(self, model: OwnNetwork) -> None:
        super().__init__()
        sr.reset(model)  # State that is part of a graph cannot be copied.
        self.model = copy.deepcopy(model)
        self.model.module = uncompiled(self.model.module)
        self.model.unpool()

    def forward(self, x: Tensor) -> Tensor:
        return self.model.outputs(x)


class _Steps(nn.Module):
    """Modules that are called as `sr.Step` is, one after another. They share the count of steps."""

    def __init__(self, *steps: nn.Module) -> None:
        super().__init__()
        self.steps: Any = nn.ModuleList(steps)
        self.sizes: list[int] = []

    def initial_state(self, x: Tensor) -> tuple[Tensor, ...]:
        states = []
        for step in self.steps:
            states.append(step.initial_state(x))
            x = step(x, *states[-1])[0].detach()
        self.sizes = [len(state) - 1 for state in states]
        return states[0][0], *(value for state in states for value in state[1:])

    def forward(self, x: Tensor, *state: Tensor) -> tuple[Tensor, ...]:
        t = state[0]
        new: list[Tensor] = []
        for step, size in zip(self.steps, self.sizes, strict=True):
            x, _, *own = step(x, t, *state[1 + len(new) :][:size])
            new += own
        return x, t + 1, *new


class _Restarted(nn.Module):
    """A pooling's step, which forgets what it has gathered at the step `skip`."""

    def __init__(self, step: sr.Step, skip: int) -> None:
        super().__init__()
        self.step, self.skip = step, skip

    def initial_state(self, x: Tensor) -> tuple[Tensor, ...]:
        return self.step.initial_state(x)

    def forward(self, x: Tensor, t: Tensor, *sums: Tensor) -> tuple[Tensor, ...]:
        kept = (torch.where(t == self.skip, 0, each) for each in sums)
        return self.step(x, torch.where(t < self.skip, t, t - self.skip), *kept)


def to_onnx(step: Any, x: Tensor) -> onnx.ModelProto:
    """For steps like `x`. The metadata's "initial_state" has each state input's value for one sample."""
    x = torch.stack([x[0], x[0]])  # An exporter would take a batch of one for a constant.
    state, batch = step.initial_state(x), {0: torch.export.Dim("batch")}
    names = ["t", *(f"state{index}" for index in range(1, len(state)))]
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        program: Any = torch.onnx.export(
            step.eval(),
            (x, *state),
            input_names=["x", *names],
            output_names=["y", *(f"next_{name}" for name in names)],
            dynamic_shapes=(batch, (None, *[batch] * (len(state) - 1))),
            verbose=False,
        )
    model = program.model_proto
    for node in model.graph.node:  # Stack traces, with the paths of this machine.
        del node.metadata_props[:]
    first = {name: (value[:1] if value.ndim else value).tolist() for name, value in zip(names, state, strict=True)}
    model.metadata_props.add(key="initial_state", value=json.dumps(first))
    return model


class Runtime:
    """Loops what `to_onnx` gives in ONNX Runtime, from the file's own initial state."""

    def __init__(self, model: onnx.ModelProto) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1  # A step is too short to share.
        self.session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
        self.first = json.loads(self.session.get_modelmeta().custom_metadata_map["initial_state"])

    def run(self, x: np.ndarray) -> list[np.ndarray]:
        """[T, B, ...] to each step's output."""
        count, *variables = self.first.values()
        state = [np.array(count, np.int64), *(np.array(each, np.float32).repeat(x.shape[1], 0) for each in variables)]
        names, outputs = ["x", *self.first], []
        for frame in x:
            y, *state = self.session.run(None, dict(zip(names, [frame, *state], strict=True)))
            outputs.append(y)
        return outputs
