"""Runs suites of cases, and prints, saves and plots the results."""

import functools
import multiprocessing
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from matplotlib.figure import Figure

from snn_rhythm_recipes.benchmark.cases import OURS, PLAIN, SUITES, Case
from snn_rhythm_recipes.benchmark.measure import matrix_product_rate, measure, useful_operations
from snn_rhythm_recipes.errors import RecipeError, unknown
from snn_rhythm_recipes.support.machine import device_name, versions
from snn_rhythm_recipes.training.evaluation import pick_device
from snn_rhythm_recipes.training.run_folder import write_json

_PATIENCE = 300
"""Seconds for one contender."""


def run_benchmark(suites: list[str], out: Path, wanted_device: str, steps: int | None, batch: int | None) -> None:
    if wrong := next((name for name in suites if name not in (*SUITES, "all")), None):
        raise RecipeError(unknown("suite", wrong, [*SUITES, "all"]))
    device = pick_device(wanted_device).type
    out.mkdir(parents=True, exist_ok=True)
    machine = _describe_machine(device)
    print(", ".join(f"{key} {value}" for key, value in machine.items()))

    rows = []
    for suite in SUITES if "all" in suites else suites:
        for case in SUITES[suite]:
            case = replace(case, steps=steps or case.steps, batch=batch or case.batch)
            results = {name: _measured(case.seen_by(name), name, device) for name in case.contenders(device)}
            rows.append({"suite": suite, "label": _label(case), "case": asdict(case), "results": results})
            if case.neuron == "Leaky" and not (case.model or case.is_stream) and "seconds" in results[OURS]:
                rate = useful_operations(case) / results[OURS]["seconds"]
                rows[-1]["share_of_product_rate"] = rate / (machine["product_gflops"] * 1e9)
            _print(rows[-1])
            write_json(out / "bench.json", {"format": 1, "machine": machine, "rows": rows})
    _plot(rows).savefig(out / "bench.png", dpi=120)
    print(f"\nSaved bench.json and bench.png in {out}")


@functools.cache
def _measured(case: Case, contender: str, device: str) -> dict[str, Any]:
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        try:
            result = pool.apply_async(measure, (case, contender, device)).get(_PATIENCE)
            pool.close()  # Leaving the context would kill the process before it has tidied up.
            pool.join()
            return result
        except multiprocessing.TimeoutError:
            if contender == OURS:
                raise RecipeError(f"{OURS} did not finish {_label(case)} in {_PATIENCE} s") from None
            return {"skipped": f"it did not finish in {_PATIENCE} s"}
        except ModuleNotFoundError as error:
            return {"skipped": f"{error.name} is not installed"}
        except Exception as error:
            if contender == OURS:
                raise
            return {"skipped": f"it failed with {type(error).__name__}: {str(error).partition(chr(10))[0]}"}


def _describe_machine(device: str) -> dict[str, Any]:
    rate = round(matrix_product_rate(device) / 1e9, 1)
    return {"device": device_name(device), "threads": torch.get_num_threads(), "product_gflops": rate, **versions()}


def _label(case: Case) -> str:
    if case.model:
        waves = {None: "", True: ", a wave per channel", False: ", a wave per neuron"}[case.per_channel]
        rhythm = f"duty {case.duty or 'as chosen'}{waves}" if case.has_rhythm else "no rhythm"
        shortest = f"{case.steps // 3} to " * case.has_varying_lengths
        return f"{case.model}, T {shortest}{case.steps}, batch {case.batch}, {rhythm}"
    sizes, length = case.widths[1:-1], "one streamed step" if case.is_stream else f"T {case.steps}"
    duty = sum(case.rhythm(layer).mean_duty * size for layer, size in enumerate(sizes)) / sum(sizes)
    return f"{case.neuron} {'-'.join(map(str, case.widths))}, {length}, batch {case.batch}, duty {duty:.3f}"


def _print(row: dict[str, Any]) -> None:
    print(f"\n{row['label']}")
    plain = row["results"].get(PLAIN, {}).get("seconds")
    for name, result in row["results"].items():
        if "skipped" in result:
            print(f"  {name:24} skipped: {result['skipped']}")
        else:
            speed = f", {plain / result['seconds']:.1f} times the plain loop's speed" if plain else ""
            cost = f"{result['seconds'] * 1e3:9.3f} ms {result['extra_bytes'] / 1e6:6.0f} MB"
            print(f"  {name:24} {cost}, first call {result['first_call_seconds']:5.1f} s{speed}", flush=True)


def _plot(rows: list[dict[str, Any]]) -> Figure:
    figure = Figure(figsize=(11, 1.6 + 0.3 * len(rows)), layout="constrained")
    time, memory = figure.subplots(1, 2, sharey=True)
    for name in dict.fromkeys([OURS, *(name for row in rows for name in row["results"])]):
        found = {
            place: row["results"][name] for place, row in enumerate(rows) if "seconds" in row["results"].get(name, {})
        }
        style: dict[str, Any] = {"marker": "o" if name in (OURS, PLAIN) else "|", "linestyle": "", "markersize": 8}
        time.semilogx(
            [result["seconds"] * 1e3 for result in found.values()], list(found), label=name if found else None, **style
        )
        memory.semilogx([max(result["extra_bytes"] / 1e6, 1) for result in found.values()], list(found), **style)
    time.set_yticks(range(len(rows)), [row["label"] for row in rows], fontsize="small")
    time.set(xlabel="time (ms)", ylim=(len(rows) - 0.5, -0.5))
    memory.set_xlabel("extra memory (MB)")
    for ax in (time, memory):
        ax.grid(alpha=0.3)
    figure.legend(loc="outside upper right", ncols=6, frameon=False, fontsize="small")
    return figure
