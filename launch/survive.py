"""train.py, but when a rank dies the others go on from the last checkpoint, without a restart.

python launch/tolerant.py 4 launch/survive.py --checkpoint run --save-every 10    # then kill one
"""

import argparse
import contextlib
import datetime
import gc
import secrets
import sys
from collections.abc import Iterator

import torch
import torch.distributed as dist
from train import join_ranks, make_exchange, make_parser, read_text, train

import ep


def shared_name(group: ep.Group, timeout: float) -> str:
    """New, and the same on all ranks: each sends a random token to each."""
    ranks = group.size
    with ep.Exchange(
        group, num_experts=ranks, hidden=16, top_k=ranks, timeout=timeout, num_sms=1
    ) as exchange:
        own = torch.tensor([list(secrets.token_bytes(16))], dtype=exchange.dtype)
        batch = exchange.dispatch(own.to(group.device), torch.arange(ranks)[None].to(group.device))
        exchange.check()
    return bytes(batch.x[0].int().tolist()).hex()


@contextlib.contextmanager
def process_group(group: ep.Group, options: argparse.Namespace) -> Iterator[None]:
    """For the dense weights. It meets in a file, since the launcher's store may have died.

    gloo raises when a peer dies, where NCCL's watchdog would end this process.
    """
    path = options.checkpoint / f"store-{shared_name(group, options.timeout)}"
    timeout = datetime.timedelta(seconds=options.timeout)
    store = dist.FileStore(str(path))
    dist.init_process_group(
        "gloo", store=store, rank=group.rank, world_size=group.size, timeout=timeout
    )
    try:
        dist.barrier()
        if group.rank == 0:
            path.unlink()
        yield
    finally:
        dist.destroy_process_group()


def attempt(group: ep.Group, text: torch.Tensor, options: argparse.Namespace) -> str | None:
    """Gives the failure's text, if any. The exception itself would keep the model alive."""
    try:
        with process_group(group, options), make_exchange(group, options, options.timeout) as own:
            train(own, text, options)
    except (ep.Error, RuntimeError) as error:  # gloo or a checkpoint may be the first to notice
        return f"{type(error).__name__}: {error}"
    return None


def main() -> None:
    parser = make_parser()
    parser.add_argument("--timeout", type=float, default=60, help="for a peer (default: 60 s)")
    options = parser.parse_args()
    if options.checkpoint is None:
        parser.error("--checkpoint is needed: a folder that all ranks see")
    options.checkpoint.mkdir(parents=True, exist_ok=True)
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
