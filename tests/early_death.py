"""A rank for test_early_deaths.py. The victim exits before it has imported anything.

Usage: early_death.py VICTIM [FILE]. With a file, it first waits until a peer has looked for it.
"""

import os
import sys
import time
from pathlib import Path

rank = os.environ.get("RANK") or os.environ["SLURM_PROCID"]
victim, *files = sys.argv[1:]
if rank == victim:
    while not all(map(os.path.exists, files)):
        time.sleep(0.05)
    sys.exit(0)  # at any other status, torchrun would end the job itself

import ep  # noqa: E402
from ep.comm import launchers, processes  # noqa: E402

launchers.SET_UP_TIMEOUT = 60
processes._START_SECONDS = 0.5  # the ranks have long been started, once torch is imported
if files:
    look = launchers.LocalRanks.exited
    launchers.LocalRanks.exited = lambda self: (look(self), Path(files[0]).touch())[0]
try:
    ep.init("cpu")
except ep.PeerError as error:
    sys.stdout.write(f"rank {rank} names {error.ranks}: {error}\n")
