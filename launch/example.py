"""One MoE layer on random routing, run in two ways. Each rank prints one line.

python launch/example.py      # alone
launch/torchrun.sh 4
launch/mpirun.sh 4
"""

import argparse
import sys

import torch
import torch.nn.functional as F

import ep

EXPERTS, TOP_K, HIDDEN, INTERMEDIATE, TOKENS = 16, 2, 256, 128, 64


def own_experts(batch: ep.Batch, gate_up: torch.Tensor, down: torch.Tensor) -> torch.Tensor:
    """Any function that gives one row for each row of `batch.x` will do."""
    y = torch.empty_like(batch.x)
    # The rows arrive sorted by local expert.
    counts = batch.counts.tolist()
    for expert, (rows, out) in enumerate(zip(batch.x.split(counts), y.split(counts), strict=True)):
        gate, up = F.linear(rows, gate_up[expert]).chunk(2, dim=1)
        out.copy_(F.linear(F.silu(gate) * up, down[expert]))
    return y


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description="One MoE layer on random routing.")
    parser.add_argument("--device", help="cpu or cuda (default: a GPU if there is one)")

    # Finds the launcher, joins its ranks and picks this rank's device.
    group = ep.init(parser.parse_args().device)

    # One exchange serves every layer of a model. Making it, and each call, is collective.
    with ep.Exchange(group, num_experts=EXPERTS, hidden=HIDDEN, top_k=TOP_K) as exchange:
        # With one seed on all ranks, the model is the same for any number of them.
        torch.manual_seed(0)
        experts = ep.Experts(exchange, intermediate=INTERMEDIATE)

        # Each rank has its own tokens, and may route them to any expert.
        torch.manual_seed(1 + group.rank)
        x = torch.randn(TOKENS, HIDDEN, dtype=exchange.dtype, device=group.device)
        scores = torch.randn(TOKENS, EXPERTS, device=group.device).softmax(dim=1)
        topk_weights, topk_idx = scores.topk(TOP_K)

        # The whole layer in one call.
        out = experts(x, topk_idx, topk_weights)

        # The same in three steps, with experts of your own.
        batch = exchange.dispatch(x, topk_idx, topk_weights)
        y = own_experts(batch, experts.gate_up_proj, experts.down_proj)
        again = exchange.combine(y, batch.route, weights=batch.weights)

        torch.testing.assert_close(again, out, rtol=0.02, atol=0.002)
        # A single write, so that the ranks' lines do not mix.
        sys.stdout.write(
            f"rank {group.rank} of {group.size} on {group.device}: {len(exchange.local_experts)}"
            f" experts, {len(batch.x)} rows received, both ways agree\n"
        )


if __name__ == "__main__":
    main()
