import subprocess
import sys

SCRIPT = """
import sys

import snntorch as snn
import torch
import torch.distributed as dist
from torch import nn

import snn_rhythm as sr


class Loop(nn.Sequential):
    def forward(self, x):
        sr.reset(self)
        return torch.stack([nn.Sequential.forward(self, step) for step in x])


def model(container, seed):
    torch.manual_seed(seed)
    layers = nn.Linear(4, 9), snn.Leaky(0.9, threshold=0.3, init_hidden=True), nn.Linear(9, 2)
    return sr.gate_model(container(*layers), period=(2, 6), duty=0.5, seed=seed)


def train(net, x):
    optimiser = torch.optim.SGD(net.parameters(), lr=0.5)
    for _ in range(3):
        optimiser.zero_grad()
        net(x).square().mean().backward()
        optimiser.step()
    return list(net.parameters())


rank = int(sys.argv[1])
dist.init_process_group("gloo", f"file://{sys.argv[2]}", rank=rank, world_size=2)
x = torch.rand(12, 6, 4, generator=torch.Generator().manual_seed(0))
for container, engine in ((Loop, "reference"), (Loop, "fused"), (sr.Sequential, "fused")):
    # Each rank starts from another seed, and with its rhythm still unsized.
    shared = train(nn.parallel.DistributedDataParallel(sr.compile(model(container, rank), engine)), x[:, rank::2])
    torch.testing.assert_close(shared, train(model(container, 0), x))
dist.destroy_process_group()
"""


def test_two_processes_equal_one(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    ranks = [subprocess.Popen([sys.executable, "-c", SCRIPT, str(rank), tmp_path / "store"]) for rank in (0, 1)]
    try:
        assert [rank.wait(timeout=300) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
