"""Real processes under each launcher. Run as a program, this file is one of their ranks."""

import contextlib
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import ep
from ep.comm import launchers

LAUNCH = Path(__file__).parents[1] / "launch"
TIME_LIMIT = 240
LAUNCHER_VARIABLES = re.compile(r"RANK$|WORLD_SIZE$|(LOCAL|MASTER|SLURM|OMPI|PMIX?|MPI|MV2)_")

needs_mpi = pytest.mark.skipif(
    not os.environ.get("CI")
    and not (Path(sys.executable).with_name("mpirun").exists() or shutil.which("mpirun")),
    reason="needs mpirun (pip install mpi4py mpich)",
)


@pytest.fixture(autouse=True)
def no_outer_launcher(monkeypatch):
    for name in filter(LAUNCHER_VARIABLES.match, list(os.environ)):
        monkeypatch.delenv(name)


def run(command, environments=({},)):
    """Starts the command once for each environment, and returns all that they print."""
    common = os.environ | {
        "PYTHON": sys.executable,
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo",
    }
    deadline = time.monotonic() + TIME_LIMIT
    with tempfile.TemporaryFile("a+") as log:
        processes = [
            subprocess.Popen(
                command, env=common | own, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )
            for own in environments
        ]
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                for process in processes:
                    process.wait(deadline - time.monotonic())
        finally:
            for process in processes:
                process.terminate()  # a launcher passes this on to its ranks
                process.wait(60)
        log.seek(0)
        output = log.read()
    assert [process.returncode for process in processes] == [0] * len(processes), output
    return output


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


def assert_example_ran(output, ranks):
    lines = re.findall(rf"rank (\d) of {ranks} on cpu: \d+ experts, (\d+) rows received", output)
    assert sorted(int(rank) for rank, _ in lines) == list(range(ranks)), output
    assert sum(int(rows) for _, rows in lines) == ranks * 64 * 2  # tokens, top-k


def assert_both_passed(output):
    assert sorted(re.findall(r"rank (\d) passed", output)) == ["0", "1"], output


@pytest.mark.parametrize("script", ["torchrun.sh", pytest.param("mpirun.sh", marks=needs_mpi)])
def test_script_starts_the_example(script):
    assert_example_ran(run([LAUNCH / script, "2", "--device", "cpu"]), 2)


def test_two_torchrun_agents_start_the_example():
    script = f'exec "$0" 127.0.0.1:{free_port()} 2 "$NODE" 1 --device cpu'
    agents = [{"NODE": node, "EP_RANKS_PER_NODE": "1"} for node in "01"]
    assert_example_ran(run(["bash", "-c", script, LAUNCH / "torchrun-nodes.sh"], agents), 2)


@needs_mpi
def test_mpirun_starts_a_module_on_two_hosts(tmp_path):
    """MPICH takes any two names for two machines, and can start their ranks without ssh."""
    if not Path(sys.executable).with_name("hydra_pmi_proxy").exists():
        pytest.skip("needs MPICH (pip install mpich)")
    settings = {
        "HYDRA_LAUNCHER": "fork",
        "HYDRA_IFACE": "lo",
        "FI_PROVIDER": "tcp",
        "FI_TCP_IFACE": "lo",
        "UCX_NET_DEVICES": "lo",
        "EP_RANKS_PER_NODE": "1",
        "PYTHONPATH": str(LAUNCH),
    }
    command = [LAUNCH / "mpirun-nodes.sh", "127.0.0.1,127.0.0.2", "1", "-m", "example"]
    assert_example_ran(run([*command, "--device", "cpu"], [settings]), 2)


def program_on_path(folder, name, text):
    path = folder / name
    path.write_text(text)
    path.chmod(0o755)
    return {"PATH": f"{folder}:{os.environ['PATH']}"}


def test_open_mpi_gets_the_hosts_and_the_settings(tmp_path):
    text = '#!/bin/sh\necho "mpirun (Open MPI) 4.1.4"\nprintf "<%s>" "$@"\n'
    program_on_path(tmp_path, "mpirun", text)
    settings = {"MPIRUN": str(tmp_path / "mpirun"), "EP_INTERFACE": "ib0", "SECRET": "1"}
    output = run([LAUNCH / "mpirun-nodes.sh", "a,b.c", "8", "my train.py", "$x"], [settings])
    assert "<--host><a:8,b.c:8>" in output
    assert "<--bind-to><none>" in output
    assert "<-x><EP_INTERFACE>" in output
    assert "SECRET" not in output
    assert output.endswith(f"<-n><16><{sys.executable}><my train.py><$x>")


@pytest.fixture
def slurm(tmp_path):
    text = f"#!{sys.executable}\n" + Path(__file__).with_name("slurm_stand_in.py").read_text()
    program_on_path(tmp_path, "sbatch", text)
    return program_on_path(tmp_path, "srun", text) | {"MASTER_PORT": free_port()}


def test_slurm_script_submits_itself_and_starts_the_example(slurm):
    assert_example_ran(run([LAUNCH / "slurm.sh", "2", "1", "--device", "cpu"], [slurm]), 2)


@pytest.mark.parametrize("start", [[], ["sbatch", "--nodes", "2", "--ntasks-per-node", "3"]])
def test_slurm_script_passes_arguments_on_as_they_are(slurm, tmp_path, monkeypatch, start):
    monkeypatch.chdir(LAUNCH.parent)
    program = tmp_path / "my program.py"
    program.write_text("import os, sys\nos.write(1, f'{sys.argv[1:]}\\n'.encode())\n")
    arguments = ["two words", "$HOME; 'x'", "", "line\nbreak", "*"]
    output = run([*start, LAUNCH / "slurm.sh", "2", "3", program, *arguments], [slurm])
    assert output.splitlines() == [str(arguments)] * 6


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("torchrun.sh 0", "RANKS is '0'"),
        ("mpirun.sh four", "RANKS is 'four'"),
        ("torchrun-nodes.sh", "HOST[:PORT] is ''"),
        ("torchrun-nodes.sh 127.0.0.1:port 2 0", "HOST[:PORT] is '127.0.0.1:port'"),
        ("torchrun-nodes.sh 127.0.0.1 0 0", "NODES is '0'"),
        ("torchrun-nodes.sh 127.0.0.1 2 2", "NODE is '2'; it must be from 0 to 1"),
        ("torchrun-nodes.sh 127.0.0.1 2 0 train.py", "RANKS is 'train.py'"),
        ("mpirun-nodes.sh", "the hosts are ''"),
        ("mpirun-nodes.sh localhost,,localhost", "the hosts are 'localhost,,localhost'"),
        ("slurm.sh", "NODES is ''"),
    ],
)
def test_script_rejects_a_bad_argument(command, message):
    script, *arguments = command.split()
    result = subprocess.run(
        [LAUNCH / script, *arguments], capture_output=True, text=True, timeout=30
    )
    assert result.returncode == 2
    assert message in result.stderr
    assert "usage" in result.stderr


def test_alone():
    exercise(ep.init("cpu"), 0, 1)


def test_process_group_before_init_under_torchrun():
    assert_both_passed(run([LAUNCH / "torchrun.sh", "2", __file__, "process_group_first"]))


def test_process_group_after_init_under_srun():
    step = {
        "SLURM_JOB_ID": "7",
        "SLURM_STEP_ID": "0",
        "SLURM_STEP_NUM_TASKS": "2",
        "SLURM_STEP_NODELIST": "127.0.0.[1-2]",
        "MASTER_PORT": free_port(),
    }
    ranks = [step | {"SLURM_PROCID": rank, "SLURM_LOCALID": rank} for rank in "01"]
    assert_both_passed(run([sys.executable, __file__, "srun"], ranks))


@needs_mpi
def test_group_over_mpi_communicators():
    assert_both_passed(run([LAUNCH / "mpirun.sh", "2", __file__, "mpi_communicators"]))


@pytest.mark.parametrize(
    ("names", "launcher"),
    [
        ("", None),
        ("SLURM_JOB_ID SLURM_PROCID", None),  # a batch script, outside any srun
        ("SLURM_STEP_NUM_TASKS PMI_RANK", "srun"),
        ("SLURM_STEP_NUM_TASKS RANK WORLD_SIZE", "torchrun"),
        ("SLURM_STEP_NUM_TASKS OMPI_COMM_WORLD_SIZE", "mpirun"),
        ("SLURM_STEP_NUM_TASKS MPI_LOCALRANKID PMI_RANK", "mpirun"),
        ("PMIX_RANK", "mpirun"),
    ],
)
def test_the_innermost_launcher_wins(monkeypatch, names, launcher):
    for name in names.split():
        monkeypatch.setenv(name, "1")
    assert launchers.find_launcher() == launcher


def test_a_bad_variable_is_named(monkeypatch):
    monkeypatch.setenv("RANK", "first")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(ep.InputError, match="RANK is 'first'"):
        ep.init("cpu")


def exercise(group, rank, size):
    """Sends a token to every rank, which multiplies it by its own number plus one."""
    assert (group.rank, group.size) == (rank, size)
    with ep.Exchange(
        group, num_experts=size, hidden=8, top_k=size, dtype=torch.float32, timeout=TIME_LIMIT
    ) as exchange:
        x = torch.arange(8.0)[None] + rank
        batch = exchange.dispatch(x, torch.arange(size)[None])
        out = exchange.combine(batch.x * (rank + 1), batch.route, weights=None)
    assert torch.equal(out, x * sum(range(1, size + 1)))


def exercise_process_group():
    total = torch.ones(())
    dist.all_reduce(total)
    assert total == 2


def process_group_first():
    rank = int(os.environ["RANK"])
    dist.init_process_group("gloo")
    exercise(ep.init("cpu"), rank, 2)
    exercise(ep.Group(dist.group.WORLD, "cpu"), rank, 2)
    exercise_process_group()
    dist.destroy_process_group()
    return rank


def srun():
    rank = int(os.environ["SLURM_PROCID"])
    group = ep.init("cpu")
    assert not dist.is_initialized()
    address = f"tcp://127.0.0.1:{os.environ['MASTER_PORT']}"  # the one that ep has just used
    dist.init_process_group("gloo", init_method=address, rank=rank, world_size=2)
    exercise_process_group()
    exercise(group, rank, 2)
    exercise(ep.init("cpu"), rank, 2)
    dist.destroy_process_group()
    return rank


def mpi_communicators():
    from mpi4py import MPI

    world = MPI.COMM_WORLD
    rank = world.Get_rank()
    exercise(ep.Group(world.Split(0, key=-rank), "cpu"), 1 - rank, 2)
    exercise(ep.Group(world.Split(rank), "cpu"), 0, 1)
    with pytest.raises(ep.InputError, match="that this process belongs to"):
        ep.Group(MPI.COMM_NULL, "cpu")

    os.environ["OMPI_COMM_WORLD_SIZE"] = "3"  # as if mpirun were of another MPI than mpi4py's
    with pytest.raises(ep.Error, match=r"started 3 ranks .* mpi4py sees 2"):
        ep.init("cpu")
    return rank


if __name__ == "__main__":
    sys.stdout.write(f"rank {globals()[sys.argv[1]]()} passed\n")
