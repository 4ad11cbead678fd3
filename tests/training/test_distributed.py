"""Two gloo processes on loopback. Each runs this file as a script."""

import itertools
import json
import math
import os
import signal
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch import distributed, nn

from pyro_amortize.training.loop import train
from pyro_amortize.training.schedule import Plan
from tests.helpers import RNG


class Mean(nn.Module):
    def __init__(self):
        super().__init__()
        self.loc = nn.Parameter(torch.randn(()))
        self.seldom_used = nn.Parameter(torch.zeros(()))

    def loss(self, rng, batch, progress):
        y, offset, both = batch
        return (y - self.loc).square() + offset + ((self.seldom_used - 1).square() if both else 0)


def work(rank, folder):
    distributed.init_process_group("gloo", init_method=(folder / "store").as_uri(), rank=rank, world_size=2)
    torch.manual_seed(rank)

    def batches(interrupt):
        # The ranks' data have means 1 and 3, and only the second rank meets trouble.
        for step in itertools.count():
            if interrupt and rank == 1 and step == 10:
                signal.raise_signal(signal.SIGINT)
            offset = math.inf if rank == 1 and step == 3 else 0.0
            yield 1 + 2 * rank + 0.1 * torch.randn(32), offset, rank == 1 and step % 2

    validation = [(torch.full((20 + rank,), 1.0 + 2 * rank), 0.0, True)]
    plan = Plan(100, 0.2, stage="together", checkpoint=folder / "checkpoint")
    results = {}
    for name in ("whole", "resumed", "deadline", "interrupted"):
        if name == "deadline":
            plan = replace(plan, steps=10**6, checkpoint=None, deadline=time.monotonic() + 0.3 + 600 * rank)
        if name == "interrupted":
            plan = replace(plan, steps=100, deadline=None)
        objective = Mean()
        with torch.no_grad():
            outcome = train(RNG, objective, batches(name == "interrupted"), validation, plan)
        results[name] = {
            "weights": [value.item() for value in objective.parameters()],
            "history": [(record.step, record.validation_loss) for record in outcome.history],
            "skipped": outcome.skipped,
            "interrupted": outcome.interrupted,
        }
        distributed.barrier()
    print(json.dumps(results))
    distributed.destroy_process_group()


def test_two_ranks_agree(tmp_path):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    commands = [[sys.executable, __file__, str(rank), str(tmp_path)] for rank in range(2)]
    workers = [
        subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
        for command in commands
    ]
    try:
        outputs, errors = zip(*(worker.communicate(timeout=180) for worker in workers), strict=True)
    finally:
        for worker in workers:
            worker.kill()
    assert [worker.returncode for worker in workers] == [0, 0], errors
    first, second = (json.loads(output.splitlines()[-1]) for output in outputs)
    assert first == second
    assert first["whole"]["weights"] == pytest.approx([2, 1], abs=0.1)
    assert first["whole"]["skipped"] == 1
    assert first["resumed"] == first["whole"]
    assert first["deadline"]["history"][-1][0] < 10**6
    assert first["interrupted"]["interrupted"]
    assert "Training" in errors[0] and "Training" not in errors[1]


if __name__ == "__main__":
    work(int(sys.argv[1]), Path(sys.argv[2]))
