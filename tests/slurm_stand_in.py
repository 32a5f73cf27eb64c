"""Stands in for sbatch or srun, by the name that it is called by, and runs the job on this machine.

It knows only the options that launch/slurm.sh uses, and sets the variables that Slurm documents.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path


def sbatch(parser):
    parser.add_argument("--exclusive", action="store_true")
    parser.add_argument("--job-name")
    command = parser.parse_args().command
    job = {"SLURM_JOB_ID": "7", "SLURM_SUBMIT_DIR": os.getcwd()}
    with tempfile.TemporaryDirectory() as spool:
        copy = Path(spool, "slurm_script")
        copy.write_text(Path(command[0]).read_text() if command else sys.stdin.read())
        copy.chmod(0o700)
        return subprocess.run([copy, *command[1:]], env=os.environ | job).returncode


def srun(parser):
    parser.add_argument("--ntasks", type=int, required=True)
    parser.add_argument("--cpu-bind", choices=["none"], required=True)
    parser.add_argument("--kill-on-bad-exit", choices=["1"], required=True)
    options = parser.parse_args()
    assert options.ntasks == options.nodes * options.ntasks_per_node
    step = {
        "SLURM_STEP_ID": "0",
        "SLURM_STEP_NUM_TASKS": str(options.ntasks),
        "SLURM_STEP_NODELIST": f"127.0.0.[1-{options.nodes}]",
        "EP_RANKS_PER_NODE": str(options.ntasks_per_node),  # in place of real machines
    }
    tasks = []
    for rank in range(options.ntasks):
        own = {"SLURM_PROCID": str(rank), "SLURM_LOCALID": str(rank % options.ntasks_per_node)}
        tasks.append(subprocess.Popen(options.command, env=os.environ | step | own))
    return max(abs(task.wait()) for task in tasks)


if __name__ == "__main__":
    common = argparse.ArgumentParser(allow_abbrev=False)
    common.add_argument("--nodes", type=int, required=True)
    common.add_argument("--ntasks-per-node", type=int, required=True)
    common.add_argument("command", nargs=argparse.REMAINDER)
    sys.exit({"sbatch": sbatch, "srun": srun}[Path(sys.argv[0]).name](common))
