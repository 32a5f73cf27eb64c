"""Gives a masked rank's place to a new process. Whatever fails on the way, the others serve on."""

import contextlib
import warnings
from typing import Any, Protocol

from ep._base.errors import Error, PeerError
from ep.comm.channel import Channel
from ep.comm.rejoin import Rendezvous
from ep.exchange.communicator import Communicator
from ep.exchange.memory import segments

PHASE = "ep.admit"


class Model(Protocol):
    """What runs on the exchange."""

    def terms(self) -> Any:
        """Of the new process, as JSON."""

    def refusal(self, rank: int, terms: Any) -> str | None: ...

    def fill(self, rank: int) -> None:
        """Brings the new rank its weights. Collective."""


def has_masked_ranks(communicator: Communicator) -> bool:
    """Collective, and the same on all ranks."""
    with communicator:
        views = communicator.channel.all_gather(communicator.masked_ranks, PHASE)
    return any(view.value for view in views)


def admit(
    communicator: Communicator, rendezvous: Rendezvous, model: Model, seconds: float
) -> int | None:
    """Collective. Gives the rank that has joined, if one has. A new one waits for `seconds`."""
    with communicator:
        if communicator.is_new:
            return _join(communicator, rendezvous, model, seconds)
        try:
            if (found := _find_request(communicator, rendezvous, model)) is None:
                return None
            _let_in(communicator, rendezvous, model, *found)
        except PeerError:
            raise
        except Error as error:
            warnings.warn(f"ep: no rank could be admitted: {error}", RuntimeWarning, stacklevel=3)
            return None
        return found[0]


def _shapes(communicator: Communicator) -> list[dict[str, Any]]:
    return [each.terms() for each in communicator.layer_settings]


def _find_request(
    communicator: Communicator, rendezvous: Rendezvous, model: Model
) -> tuple[int, str] | None:
    channel = communicator.channel
    masked = communicator.masked_ranks
    # A stopped rank of this node could still write where its successor is to. The new channel would
    # not show its end, so all must have ended.
    near = (channel.peers[r] for r in masked if r in channel.peers and not channel.is_remote(r))
    free = masked if all(peer.has_left for peer in near) else []
    views = channel.all_gather(free, PHASE)
    assert channel.masks is not None
    with channel.all_or_none(PHASE) as found, channel.masks.excused():
        if channel.rank == next(r for r, view in enumerate(views) if not view.is_stand_in):
            rendezvous.describe(communicator.group)
            ranks = [rank for rank in free if all(rank in view.value for view in views)]
            if request := rendezvous.take_request(ranks):
                rank, name, (shapes, terms) = request
                if refusal := _difference(_shapes(communicator), shapes) or model.refusal(
                    rank, terms
                ):
                    rendezvous.answer(name, refusal)
                else:
                    found.append((rank, name))
    return found[0] if found else None


def _difference(own: list[dict[str, Any]], theirs: list[dict[str, Any]]) -> str | None:
    for first, second in zip(own, theirs, strict=False):
        for field, value in first.items():
            if second.get(field) != value:
                return f"its {field} is {second.get(field)}, and that of the others {value}"
    if len(own) != len(theirs):
        return f"its exchange has {len(theirs)} layer shapes, and that of the others {len(own)}"
    return None


def _let_in(
    communicator: Communicator, rendezvous: Rendezvous, model: Model, rank: int, name: str
) -> None:
    old = communicator.channel
    serving = communicator.await_quiet(PHASE)
    members = sorted([*serving, rank])
    assert old.masks is not None
    with contextlib.ExitStack() as undo:
        with old.all_or_none(PHASE), old.masks.excused():
            try:
                if old.rank == serving[0]:
                    rendezvous.answer(name, None, members)
                meeting = _meet(communicator, rendezvous, name, members, undo)
            except PeerError as error:  # of the new channel
                raise Error(str(error)) from error
        undo.pop_all()
    try:
        _start_anew(communicator, *meeting)
        model.fill(rank)
    except PeerError:
        raise
    except Error:
        _go_on_without_it(communicator)
        raise


def _join(communicator: Communicator, rendezvous: Rendezvous, model: Model, seconds: float) -> int:
    rank, terms = communicator.group.rank, [_shapes(communicator), model.terms()]
    communicator.await_quiet(PHASE)
    name, members = rendezvous.ask(rank, terms, seconds)
    try:
        with contextlib.ExitStack() as undo:
            _start_anew(communicator, *_meet(communicator, rendezvous, name, members, undo))
            if len(communicator.masked_ranks) + 1 == communicator.group.size:
                raise Error("the other ranks have gone on without it")
            model.fill(rank)
            undo.pop_all()
    except Error as error:
        raise PeerError(f"rank {rank} could not be admitted: {error}", [rank]) from error
    communicator.is_new = False
    return rank


def _meet(
    communicator: Communicator,
    rendezvous: Rendezvous,
    name: str,
    members: list[int],
    undo: contextlib.ExitStack,
) -> tuple[Channel, int, Any]:
    """Changes nothing yet. Gives the new channel, the next epoch, and any launch flags."""
    network = communicator.group._network
    channel = rendezvous.connect(
        name, members, communicator.channel, network.host if network else None
    )
    undo.callback(channel.close)
    epoch = max(each.value for each in channel.all_gather(communicator.endpoint.epoch(), PHASE))
    return channel, epoch, None if network else communicator.new_launch_flags(channel, PHASE)


def _start_anew(communicator: Communicator, channel: Channel, epoch: int, flags: Any) -> None:
    """No peer launches a kernel before it has this rank's segments, which come last."""
    old, endpoint, table = communicator.channel, communicator.endpoint, communicator.table
    assert old.masks is not None
    old.masks.stop(None)
    communicator.stop_proxy()
    for rank in communicator.masked_ranks:
        endpoint.detach(rank)
    old.close()
    old.masks = None  # they hold the endpoint's memory
    endpoint.restart(epoch)
    communicator.channel, communicator.warns_of_masks = channel, False
    communicator.start_masks()
    if flags is not None:
        communicator.use_launch_flags(flags, channel.rank, channel.size)
    else:
        communicator.start_proxy(PHASE)
    communicator.retire_grown_scratch()
    table.unshared[segments.FLAGS] = endpoint.flags()
    communicator.scratch.offer_reserved(communicator.scratch.reserved)
    communicator.share_segments(PHASE)


def _go_on_without_it(communicator: Communicator) -> None:
    """After an error that all have raised, on which the new rank leaves."""
    communicator.channel.all_gather(None, PHASE)  # which ends once it is masked
    if communicator.group._network is not None and not communicator.has_proxy:
        try:
            communicator.start_proxy(PHASE)
        except Error as error:
            raise PeerError(str(error), [communicator.group.rank]) from error
