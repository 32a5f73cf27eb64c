"""Starts ranks on this machine and, unlike torchrun, lets the rest run on when one dies.

python launch/tolerant.py 4 launch/survive.py --checkpoint run

The job has succeeded once any rank has. Ranks that are still there some time later are killed.
"""

import argparse
import os
import signal
import socket
import subprocess
import sys
import time

GRACE_SECONDS = 30


def start(ranks: int, program: list[str], processes: list[subprocess.Popen[bytes]]) -> None:
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    threads = max(len(os.sched_getaffinity(0)) // ranks, 1)
    common = {"OMP_NUM_THREADS": str(threads), "GLOO_SOCKET_IFNAME": "lo", **os.environ}
    common |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": str(ranks)}
    # With these, the others see a rank exit even before it has joined them.
    common |= {"EP_LAUNCHER_PID": str(os.getpid()), "LOCAL_WORLD_SIZE": str(ranks)}
    for rank in range(ranks):
        own = {"RANK": str(rank), "LOCAL_RANK": str(rank)}
        processes.append(subprocess.Popen([sys.executable, *program], env=common | own))
        print(f"rank {rank} is process {processes[-1].pid}", file=sys.stderr)


def supervise(processes: list[subprocess.Popen[bytes]]) -> bool:
    running, deadline = dict(enumerate(processes)), None
    while running and (deadline is None or time.monotonic() < deadline):
        time.sleep(0.05)
        for rank in [rank for rank, process in running.items() if process.poll() is not None]:
            if (code := running.pop(rank).returncode) == 0:
                deadline = deadline or time.monotonic() + GRACE_SECONDS
            else:
                cause = f"signal {-code}" if code < 0 else f"exit code {code}"
                print(f"rank {rank} has ended with {cause}", file=sys.stderr)
    return deadline is not None


def main() -> int:
    parser = argparse.ArgumentParser(description="Starts ranks, and tolerates their deaths.")
    parser.add_argument("ranks", type=int)
    parser.add_argument("program", nargs=argparse.REMAINDER, help="a Python file, and arguments")
    options = parser.parse_args()
    if options.ranks < 1 or not options.program:
        parser.error("give a number of ranks from 1, and a program")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    processes: list[subprocess.Popen[bytes]] = []
    try:
        start(options.ranks, options.program, processes)
        return 0 if supervise(processes) else 1
    except KeyboardInterrupt:
        return 130
    finally:
        for process in processes:
            process.kill()
            process.wait()


if __name__ == "__main__":
    sys.exit(main())
