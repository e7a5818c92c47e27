import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import snn_rhythm_recipes as recipes

pytest.importorskip("onnxscript")
import onnx

from snn_rhythm_recipes.training import exporting

SMALL = ["--epochs", 1, "batch_size=4", "limit_batches=1", "engine=reference"]
OWN = """
import snntorch as snn, torch
from torch import nn

class Net(nn.Module):
    def __init__(self, inputs, classes):
        super().__init__()
        self.fc, self.lif, self.head = nn.Linear(inputs, 8), snn.Leaky(0.9), nn.Linear(8, classes)

    def forward(self, x):
        mem, outputs = self.lif.reset_mem(), []
        for step in x:
            spk, mem = self.lif(self.fc(step), mem)
            outputs.append(self.head(spk))
        return torch.stack(outputs)
"""


def about(path):
    return {entry.key: json.loads(entry.value) for entry in onnx.load(path).metadata_props}


def test_the_manuals_example_labels_real_clips_as_predict_does(cli, shared):
    for archive in (shared / "data/gsc").glob("*.tar.xz"):
        subprocess.run(["tar", "-xf", archive], check=True)
    data = Path("speech_commands_v0.02")
    cli("train", "gsc", "--data", data, "--epochs", 3, "model.widths=[32,32]", "--out", "run")
    cli("export", "run", "keywords.onnx")
    clips = [str(data / name) for name in (data / "testing_list.txt").read_text().split()[::20]]
    example = re.search(r"```python\n(.*?)```", (Path(__file__).parents[2] / "docs/export.md").read_text(), re.S)[1]
    script = f"import sys\nfor clip in sys.argv[1:]: exec({example!r}.replace('clip.wav', clip))\n"
    script += "assert not {'torch', 'snn_rhythm'} & set(sys.modules)"
    labels = subprocess.check_output([sys.executable, "-c", script, *clips], text=True).split()
    assert labels == [each.label for each in recipes.predict("run", clips)]
    assert len(set(labels)) > 2


@pytest.mark.parametrize(
    ("task", "options"),
    [
        ("psmnist", []),
        ("shd", ["--preset", "paper", "data.steps=30", "model.dendritic.branches=2"]),
        ("ptb", ["data.embedding=5", "data.steps=40"]),
        ("folder", ["--model", "net.py:Net", "rhythm.duty=0.5"]),
    ],
)
def test_a_run_exports_with_its_labels_and_encoding(cli, dataset, task, options):
    Path("net.py").write_text(OWN)
    code = options[:2] if task == "folder" else []
    cli("train", task, "--data", dataset(task), *SMALL, *options, *["model.widths=[6]"] * (not code), "--out", "run")
    assert "7 of 7" in cli("export", "run", "out/net.onnx", *code)
    found, model = about("out/net.onnx"), recipes.load("run", code=code[1] if code else None)
    assert (found["task"], found["initial_state"]["t"]) == (task, 0)
    assert str(Path(exporting.__file__).parent).encode() not in Path("out/net.onnx").read_bytes()
    if task == "psmnist":
        assert found["encoding"]["order"] == model.order.tolist()
    elif task == "folder":
        assert (found["labels"], found["encoding"]["mean"]) == (model.labels, list(model.encode.mean))
    elif task == "shd":  # Shorter than the steps that its pooling skips.
        x = torch.rand(5, 2, 700)
        y = exporting.Runtime(onnx.load("out/net.onnx")).run(x.numpy())[-1]
        np.testing.assert_allclose(y, model(x).detach(), atol=1e-4)


def test_nothing_is_written_unless_it_agrees(cli, ecg, monkeypatch):
    cli(*ecg, "model.leaky.threshold=0.05", "--epochs", 1, "--out", "run")  # So that so few neurons fire.
    assert "for 7 of 7" in cli("export", "run", "right.onnx")
    with pytest.raises(SystemExit, match=r"must end in \.onnx"):
        cli("export", "run", "run/config.yaml")
    run = exporting.Runtime.run
    monkeypatch.setattr(exporting.Runtime, "run", lambda self, x: run(self, x[::-1].copy()))
    with pytest.raises(SystemExit, match="nothing was written"):
        cli("export", "run", "net.onnx")
    assert not Path("net.onnx").exists()
