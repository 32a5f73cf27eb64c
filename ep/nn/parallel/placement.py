"""A DTensor's shards are `torch.chunk`'s, so the experts must lie on their ranks in that way."""

from torch import Tensor, nn

from ep._base.errors import InputError
from ep.balance.placement import chunk_placement
from ep.balance.transfer import Send, point_to_point, transfer
from ep.exchange.exchange import Exchange
from ep.exchange.settings import default_placement
from ep.nn.data_parallel import expert_tensors
from ep.nn.experts import Experts
from ep.nn.moe import MoE
from ep.nn.rebalancing import state_dicts


def chunked(exchange: Exchange) -> tuple[int, ...]:
    return chunk_placement(exchange.num_experts, exchange.group.size)


def require_ranges(exchange: Exchange) -> None:
    default = default_placement(exchange.num_experts, exchange.group.size)
    if exchange.placement not in (chunked(exchange), default):
        raise InputError(
            "the exchange has a placement that a DTensor cannot describe, so torch would save and"
            " gather its experts wrongly; make it without one"
        )


def move_to_chunks(model: nn.Module) -> None:
    """The default ranges differ from the chunks if the ranks do not divide the experts.

    Then the layers get a sibling of their exchange, which may serve other models too. Collective.
    """
    moved: set[Tensor] = set()
    for layer in model.modules():
        if isinstance(layer, Experts):
            state_dicts.undo(layer, "ep.parallelize")
        if isinstance(layer, Experts) and layer.exchange.placement != chunked(layer.exchange):
            old, new = layer.exchange, layer.exchange._sibling(placement=chunked(layer.exchange))
            by_rank = point_to_point(old)
            for tensor in expert_tensors(layer).values():
                if tensor not in moved:
                    tensor.grad, tensor.data = None, _move(tensor.detach(), old, new, by_rank)
                    moved.add(tensor)
            layer._set_exchange(new)
    for layer in model.modules():
        if isinstance(layer, MoE):
            inner = next(each for each in layer.experts.modules() if isinstance(each, Experts))
            layer.exchange = inner.exchange  # PEFT may have wrapped them


def _move(tensor: Tensor, old: Exchange, new: Exchange, by_rank: Exchange) -> Tensor:
    result = tensor.new_empty((len(new.local_experts), *tensor.shape[1:]))
    if not tensor.is_meta:
        rows = dict(zip(old.local_experts, tensor, strict=True))
        results = dict(zip(new.local_experts, result, strict=True))
        ranks = enumerate(zip(old.placement, new.placement, strict=True))
        sends = [Send(*pair, rows.get(e), results.get(e)) for e, pair in ranks]
        transfer(by_rank, sends)
    return result
