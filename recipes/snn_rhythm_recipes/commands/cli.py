"""The command line. Commands import what they need, which keeps `--help` quick."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

app = typer.Typer(
    help="Train, evaluate and benchmark rhythm-gated spiking networks.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

TaskName = Annotated[str, Argument(metavar="TASK", help="One of those that `list` shows.")]
Assignments = Annotated[list[str] | None, Argument(metavar="[KEY=VALUE]...", help="Settings, such as optim.lr=0.01.")]
RunFolder = Annotated[Path, Argument(metavar="RUN_DIR")]
Data = Annotated[Path | None, Option(help="The folder that holds the dataset, a manifest, or a table of signals.")]
Preset = Annotated[str | None, Option(help="tuned (the default) or paper; for psmnist, also best; for folder, speech.")]
Family = Annotated[
    str | None, Option("--model", help="The model family, such as ffsnn or asrnn, or your own FILE.py:CLASS.")
]
Epochs = Annotated[int | None, Option(help="Passes over the training set.")]
Device = Annotated[str | None, Option(help="auto, cpu or cuda.")]
ConfigFile = Annotated[Path | None, Option("--config", help="A YAML file of settings.")]
Code = Annotated[
    str | None, Option(help="FILE.py:CLASS of your own task, or a FILE.py that registers tasks or families.")
]
RunCode = Annotated[
    str | None,
    Option("--model", "--code", help="FILE.py:CLASS of the run's own module or task. Nothing else is ever executed."),
]


def _prepared(
    task: str, assignments: list[str] | None, file: Path | None, code: str | None, model: str | None, **options: Any
) -> tuple[Any, Any]:
    """The config and the user's code, from a command's words."""
    from snn_rhythm_recipes.errors import RecipeError
    from snn_rhythm_recipes.settings.resolution import resolve
    from snn_rhythm_recipes.settings.user_code import adopt, module_settings, names_code

    supplied = adopt(code, task)
    if model and names_code(model):
        if (supplied := adopt(model, task)).module is None:
            raise RecipeError(f"--model takes FILE.py:CLASS of a module, got {model!r}")
    else:
        options["model.family"] = model
    return resolve(task, _settings(assignments, options | module_settings(supplied)), file), supplied


def _settings(assignments: list[str] | None, options: dict[str, Any]) -> dict[str, Any]:
    """The `KEY=VALUE` words, and those of the `options` that were given."""
    from snn_rhythm_recipes.errors import RecipeError
    from snn_rhythm_recipes.support.yaml_text import parse_overrides

    flags = {key: value for key, value in options.items() if value is not None}
    overrides = parse_overrides(assignments or [])
    if twice := [key for key in flags.keys() & overrides.keys() if str(flags[key]) != str(overrides[key])]:
        raise RecipeError(f"{twice[0]} is given twice, as {flags[twice[0]]} and as {overrides[twice[0]]}")
    return overrides | flags


@app.command("list")
def list_tasks() -> None:
    """List the tasks and their model families."""
    from snn_rhythm.support.text import table
    from snn_rhythm_recipes.task import task_class, task_names

    tasks = {name: task_class(name) for name in task_names()}
    rows = [(name, " ".join(task.families), (task.__doc__ or "").split("\n")[0]) for name, task in tasks.items()]
    print(table([("task", "models", "about"), *rows]))


@app.command()
def train(
    task: TaskName,
    assignments: Assignments = None,
    preset: Preset = None,
    family: Family = None,
    data: Data = None,
    download: Annotated[bool, Option("--download", help="Fetch the dataset into --data first.")] = False,
    out: Annotated[Path | None, Option(help="The run's folder; by default a new one under runs/.")] = None,
    epochs: Epochs = None,
    seed: Annotated[int | None, Option(help="Seeds the weights, the rhythms and the order of the data.")] = None,
    seeds: Annotated[int, Option(min=1, help="Train this many consecutive seeds, and report mean and spread.")] = 1,
    control: Annotated[bool, Option("--control", help="Train the same network with no rhythm.")] = False,
    device: Device = None,
    config: ConfigFile = None,
    code: Code = None,
) -> None:
    """Train a task; `folder` is for your own data. The same command resumes a run that was cut short."""
    options = {"preset": preset, "data_dir": data, "epochs": epochs, "device": device, "control": control or None}
    resolved, supplied = _prepared(task, assignments, config, code, family, seed=seed, **options)
    from snn_rhythm_recipes.training.trainer import fit, fit_seeds

    if seeds == 1:
        fit(resolved, out, download, supplied=supplied)
    else:
        fit_seeds(resolved, seeds, out, download, supplied)


@app.command()
def resume(
    run: RunFolder,
    data: Data = None,
    epochs: Annotated[int | None, Option(min=1, help="Extend the run, finished or not, to this many.")] = None,
    code: RunCode = None,
) -> None:
    """Carry on with a run from its last checkpoint."""
    from snn_rhythm_recipes.training import trainer

    trainer.resume(run, epochs=epochs, data=data, code=code)


@app.command()
def evaluate(run: RunFolder, data: Data = None, device: Device = None, code: RunCode = None) -> None:
    """Score a run's best network on the validation and test sets. Changes nothing in the run."""
    from snn_rhythm_recipes.training import evaluation

    print(json.dumps(evaluation.evaluate(run, data=data, device=device or "auto", code=code), indent=2))


@app.command()
def predict(run: RunFolder, files: Annotated[list[str], Argument(metavar="FILE...")], code: RunCode = None) -> None:
    """Give a run's classes, values or forecast for files, as CSV on standard output."""
    from snn_rhythm_recipes.training.prediction import print_predictions

    print_predictions(run, files, code)


@app.command()
def report(
    run: RunFolder,
    control: Annotated[
        Path | None, Argument(metavar="[CONTROL_DIR]", help="The same run, trained with --control.")
    ] = None,
    out: Annotated[Path | None, Option(help="The page to write; by default report.html in RUN_DIR.")] = None,
    data: Data = None,
    samples: Annotated[int, Option(min=1, help="Validation samples for the robustness tests.")] = 256,
    code: RunCode = None,
) -> None:
    """Write one HTML page on a run's energy, gradients, memory and robustness. It also takes the folders of --seeds."""
    from snn_rhythm_recipes.report.page import write_report

    write_report(run, control, out, data, samples, code)


@app.command()
def tune(
    task: TaskName,
    assignments: Assignments = None,
    trials: Annotated[int, Option(min=1, help="How many trials the search should have in the end.")] = 20,
    preset: Preset = None,
    family: Family = None,
    data: Data = None,
    out: Annotated[Path | None, Option(help="The search's folder; by default runs/TASK-tune.")] = None,
    epochs: Epochs = None,
    config: ConfigFile = None,
    code: Code = None,
) -> None:
    """Search the rhythm and the learning rate on validation data. The same command resumes a search."""
    from snn_rhythm_recipes.training import tuning

    tuning.refuse_searched(word.partition("=")[0].strip() for word in assignments or [])
    resolved, supplied = _prepared(task, assignments, config, code, family, preset=preset, data_dir=data, epochs=epochs)
    tuning.tune(resolved, trials, out, supplied)


@app.command()
def reproduce(
    words: Annotated[
        list[str] | None,
        Argument(metavar="[TASK]... [KEY=VALUE]...", help="By default all of the paper's tasks, with its settings."),
    ] = None,
    data: Annotated[Path | None, Option(help="The folder that holds the datasets.")] = None,
    out: Annotated[Path, Option(help="The folder for the runs and the table.")] = Path("runs/paper"),
    family: Annotated[
        list[str] | None, Option("--model", help="Only this family. Repeat it, or use commas, for several.")
    ] = None,
    seeds: Annotated[int, Option(min=1, help="How many seeds to train.")] = 3,
    epochs: Annotated[int | None, Option(min=1, help="Fewer or more epochs than the paper's.")] = None,
    control_epochs: Annotated[
        int | None, Option(min=1, help="Stop controls after so many epochs, and compare with gated runs as short.")
    ] = None,
    device: Device = None,
    jobs: Annotated[int | None, Option(min=1, help="Runs at a time; by default one for each GPU, or else one.")] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Only say what it will cost.")] = False,
) -> None:
    """Train the paper's networks with and without the rhythm, and write one table. The same command resumes."""
    from snn_rhythm_recipes.reproduction import command
    from snn_rhythm_recipes.reproduction.runs import Request

    settings = _settings([word for word in words or [] if "=" in word], {"epochs": epochs, "device": device})
    tasks = [word for word in words or [] if "=" not in word]
    families = [name.strip() for names in family or [] for name in names.split(",")]
    command.reproduce(tasks, families, Request(data, out, seeds, control_epochs, settings), jobs, dry_run)


@app.command()
def denoise(
    run: RunFolder,
    noisy: Annotated[Path, Argument(help="An audio file of any length.")],
    clean: Annotated[Path, Argument(help="Where to write the result, at the same rate and with the same channels.")],
) -> None:
    """Clean an audio file with a trained ndns run."""
    from snn_rhythm_recipes.enhancement.files import denoise_file

    denoise_file(run, noisy, clean)


@app.command()
def export(run: RunFolder, out: Annotated[Path, Argument(metavar="OUT.onnx")], code: RunCode = None) -> None:
    """Write one step of a run's best network as ONNX, and check it in ONNX Runtime."""
    from snn_rhythm_recipes.errors import naming_missing_extra

    with naming_missing_extra("onnx,recipes"):
        from snn_rhythm_recipes.training.exporting import export_run

        print(export_run(run, out, code))


@app.command()
def check() -> None:
    """Print versions, and compare each engine with the plain loop on each device. Fails if any differs."""
    from snn_rhythm_recipes.commands.check import run_checks

    run_checks()


@app.command()
def bench(
    suite: Annotated[
        list[str] | None,
        Option(help="headline (the default), loops, research, stream, neurons, duty, scaling, dvs, dense or all."),
    ] = None,
    out: Annotated[Path, Option(help="The folder for bench.json and bench.png.")] = Path("runs/bench"),
    device: Annotated[str, Option(help="auto, cpu or cuda.")] = "auto",
    steps: Annotated[int | None, Option(min=1, help="Another sequence length.")] = None,
    batch: Annotated[int | None, Option(min=1, help="Another batch size.")] = None,
) -> None:
    """Time a training step, and measure its memory, beside other libraries."""
    from snn_rhythm_recipes.benchmark.runner import run_benchmark

    run_benchmark(suite or ["headline"], out, device, steps, batch)
