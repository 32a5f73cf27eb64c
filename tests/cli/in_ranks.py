"""What runs in a command's ranks before their job."""

from ep.bench import bench, host
from ep.testing import timing

TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
TORCHRUN += ["--nproc-per-node=2"]


def hasten():
    """Fewer samples and smaller yardsticks, since no test is about speed."""
    timing.SAMPLES, timing.CALLS, host.CALLS = 1, bench.VARIANTS, 2
    bench._COPIED_BYTES["cpu"], bench._GEMM_SIDE["cpu"] = 1 << 20, 64


def quickly(patch, function, *args):
    hasten()
    if patch is not None:
        patch()
    function(*args)
