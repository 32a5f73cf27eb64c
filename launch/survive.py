"""train.py, but when a rank dies the others go on from the last checkpoint, without a restart.

python launch/tolerant.py 4 launch/survive.py --checkpoint run --save-every 10    # then kill one
"""

import argparse
import gc
import sys

import torch
import torch.distributed as dist
from train import join_ranks, make_exchange, make_parser, read_text, train

import ep


def attempt(group: ep.Group, text: torch.Tensor, options: argparse.Namespace) -> str | None:
    """Gives the failure's text, if any. The exception itself would keep the model alive."""
    try:
        # gloo raises when a peer dies, where NCCL's watchdog would end this process.
        ep.init_process_group(group, "gloo", timeout=options.timeout)
        with make_exchange(group, options, options.timeout) as exchange:
            train(exchange, text, options)
    except (ep.Error, RuntimeError) as error:  # gloo or a checkpoint may be the first to notice
        return f"{type(error).__name__}: {error}"
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()
    return None


def main() -> None:
    parser = make_parser()
    parser.add_argument("--timeout", type=float, default=60, help="for a peer (default: 60 s)")
    options = parser.parse_args()
    if options.checkpoint is None:
        parser.error("--checkpoint is needed: a folder that all ranks see")
    text, group, batch = read_text(options), join_ranks(options), options.batch

    while failure := attempt(group, text, options):
        print(f"rank {group.rank}: {failure}", file=sys.stderr, flush=True)
        gc.collect()  # closes gloo's sockets, which frees the ranks that wait for this one there
        ranks, group = group.size, group.shrink(2 * options.timeout)
        if group.size == ranks:
            raise SystemExit("no rank was lost, so the failure would only come again")
        options.batch = batch - batch % group.size
        if group.rank == 0:
            print(f"going on with ranks {group.old_ranks}, batch {options.batch}", flush=True)


if __name__ == "__main__":
    main()
