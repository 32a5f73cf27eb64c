"""Sends tensors from rank to rank, as rows of an exchange. That works under any launcher."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ep._core import Phase
from ep.exchange.exchange import Exchange


class Send(NamedTuple):
    """All ranks list it. Each gives the tensors that are its own, and `result` is contiguous."""

    source: int
    target: int
    tensor: Tensor | None
    result: Tensor | None


def point_to_point(exchange: Exchange) -> Exchange:
    """One whose experts are its ranks. Collective."""
    group = exchange.group
    if exchange._communicator.is_closed:  # a model may be saved after its exchange's end
        sizes = {"num_experts": group.size, "hidden": exchange.hidden, "top_k": 1}
        return Exchange(group, **sizes, timeout=exchange.timeout)  # type: ignore[arg-type]
    return exchange._sibling(
        num_experts=group.size, top_k=1, placement=None, exact=False, max_tokens=None, replicas=0
    )


@torch.no_grad()
def transfer(exchange: Exchange, sends: Sequence[Send]) -> None:
    """Collective, on a `point_to_point` exchange. If a rank fails, all raise."""
    rank, rounds = exchange.group.rank, _rounds(sends, exchange.group.size)
    # The last round is empty, and tells the peers of a failure to store.
    arrived, result = None, None
    for own in (*rounds, []):
        try:
            # A source that has been masked has sent nothing, or zeros. The caller asks about that.
            if arrived is not None and result is not None and len(arrived):
                _bytes(result).copy_(_bytes(arrived)[: result.nbytes])
            arrived, result = None, next((s.result for s in own if s.target == rank), None)
            rows, ids = _as_rows(exchange, next((s for s in own if s.source == rank), None))
        except Exception as error:
            exchange._layer.refuse(Phase.PLAN, error, False)
        arrived = exchange.dispatch(rows, ids, layout="rank").x


def _rounds(sends: Sequence[Send], ranks: int) -> list[list[Send]]:
    """In each a rank sends one tensor at most and gets one, which bounds its memory."""
    rounds: list[list[Send]] = []
    next_send, next_receive = [0] * ranks, [0] * ranks
    for send in sends:
        number = max(next_send[send.source], next_receive[send.target])
        next_send[send.source] = next_receive[send.target] = number + 1
        if number == len(rounds):
            rounds.append([])
        rounds[number].append(send)
    return rounds


def _as_rows(exchange: Exchange, send: Send | None) -> tuple[Tensor, Tensor]:
    device, tensor = exchange.group.device, send and send.tensor
    count = 0 if tensor is None else -(-tensor.nbytes // exchange._layer.settings.row_bytes)
    rows = torch.empty((count, exchange.hidden), dtype=exchange.dtype, device=device)
    if tensor is not None and count:
        _bytes(rows)[: tensor.nbytes].view(tensor.dtype).view(tensor.shape).copy_(tensor)
    return rows, torch.full((count, 1), send.target if send else 0, device=device)


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.view(-1).view(torch.uint8)
