"""Sizes at which 16-bit and 32-bit indices wrap."""

import torch
from support import job
from support.pool import on_ranks
from support.resources import shared_bytes
from support.trips import check_both_layouts, is_peer_visible, make_case, make_exchange


@on_ranks(2)
def test_65537_tokens(group):
    exchange = make_exchange(group, num_experts=4, top_k=2, hidden=8, num_sms=3)
    case = make_case(exchange, [65_537, 3])
    case.ids[0][:, 1] = 3  # so that one expert's rows pass 2^16 too
    check_both_layouts(exchange, case)


def send_all_to_rank_1(exchange, tokens):
    rank, device, hidden = exchange.group.rank, exchange.group.device, exchange.hidden
    torch.manual_seed(0)
    number = torch.arange(tokens, device=device)
    x = torch.randint(1, 200, (251, hidden)).to(device, torch.bfloat16)[number % 251]
    x[:, 0], x[:, -1] = number % 256, number // 256
    sent = tokens if rank == 0 else 0
    ids = torch.arange(8, 16, device=device).expand(sent, 8)
    weights = torch.full((sent, 8), 1 / 8, device=device)

    batch = exchange.dispatch(x[:sent], ids, weights)
    if rank == 1:
        assert batch.x.numel() > 2**31
        assert is_peer_visible(exchange, batch.x)
        assert batch.counts.tolist() == [tokens] * 8
        assert torch.equal(batch.source()[1], number.repeat(8))
        for rows in batch.x.split(tokens):
            assert torch.equal(rows.view(torch.int64), x.view(torch.int64))
        batch.x[-1] *= 9  # a wrapped index would find an unchanged row
    job.barrier()

    out = exchange.combine(batch.x, batch.route, weights=batch.weights)
    assert out.shape == (sent, hidden)
    if rank == 0:
        x[-1] = (x[-1].float() * 7 + (x[-1] * 9).float()) / 8
        assert torch.equal(out.view(torch.int64), x.view(torch.int64))


@on_ranks(2)
def test_a_result_past_2_to_the_31_elements(group):
    before = shared_bytes()
    # Taking this many pages can keep a peer waiting on a busy machine.
    settings = {"hidden": 7168, "top_k": 8, "max_arena_bytes": 6 << 30, "timeout": 120}
    with make_exchange(group, **settings) as exchange:
        send_all_to_rank_1(exchange, 37_450)
    assert shared_bytes() - before < 1 << 26
