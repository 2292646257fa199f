"""Real processes against one. They talk through gloo, so where there is a GPU they can share it."""

import os
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent
ENVIRONMENT = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
ENVIRONMENT |= {"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}


def printed_by_rank_0(jobs, ranks, folder):
    """The time limit is below the process group's, so a rank that hangs fails the test."""
    logs = [folder / f"{rank}.txt" for rank in range(ranks)]
    command = [sys.executable, "-X", "faulthandler", HERE / "ranks.py", jobs]
    processes = []
    try:
        for rank, log in enumerate(logs):
            with log.open("w") as file:
                arguments = [*command, str(rank), str(ranks), folder]
                processes.append(subprocess.Popen(arguments, env=ENVIRONMENT, stdout=file, stderr=file))
        failed = [process.wait(400) for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert not any(failed), "\n".join(log.read_text()[-2000:] for log in logs)
    return logs[0].read_text()


def test_two_ranks_match_one_and_one_that_dies_is_an_error(tmp_path):
    printed = printed_by_rank_0("blocks,death", 2, tmp_path)
    assert all(line in printed for line in ("ulysses 2 x tp 1", "ulysses 1 x tp 2", "raised"))


def test_four_ranks_match_one(tmp_path):
    assert "ulysses 2 x tp 2" in printed_by_rank_0("blocks", 4, tmp_path)


def test_accelerated_models_under_diffusers_parallelism(tmp_path):
    assert "wan_per_token ulysses 8bit" in printed_by_rank_0("models", 3, tmp_path)


def test_the_example():
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [*launch, "--nproc-per-node=2", HERE.parent / "examples/parallel_block.py", "--tp=2"]
    printed = subprocess.check_output(command, env=ENVIRONMENT, text=True, timeout=400)
    assert float(printed.split(": ")[-1].split()[0]) < 0.02
