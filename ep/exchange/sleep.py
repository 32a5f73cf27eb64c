"""Gives an exchange's memory back, and takes it again. All of it is collective."""

import torch

from ep.exchange.communicator import Communicator


def trim(communicator: Communicator) -> None:
    """The scratch of static calls stays, since a graph may run at any time."""
    with communicator:
        communicator.await_quiet("trim")
        _give_back(communicator, "trim")


def sleep(communicator: Communicator) -> None:
    if communicator.is_asleep:
        return
    with communicator:
        communicator.await_quiet("sleep")
        endpoint = communicator.endpoint
        endpoint.set_asleep(True)
        communicator.scratch.retire_reserved()
        if not endpoint.was_captured():  # or else a graph's GEMMs have its address
            communicator.replica_memories.clear()
        if communicator.is_direct:
            communicator.free_staging_buffers("sleep")
        _give_back(communicator, "sleep")
        communicator.is_asleep, communicator.is_usable = True, False


def wake(communicator: Communicator) -> None:
    """If a rank lacks the memory, all raise and sleep on."""
    with communicator.lock:
        if not communicator.is_asleep:
            return communicator.check()
        communicator.is_asleep = False
        try:
            with communicator:
                communicator.is_usable = True
                _take_back(communicator)
        except BaseException:
            communicator.is_asleep, communicator.is_usable = True, False
            raise


def _give_back(communicator: Communicator, phase: str) -> None:
    for rank in communicator.masked_ranks:
        communicator.endpoint.detach(rank)
    communicator.retire_grown_scratch()
    communicator.arena.trim()
    if communicator.device.type == "cuda":  # the arena frees a segment only after its stream
        torch.cuda.synchronize(communicator.device)
    communicator.share_segments(phase)


def _take_back(communicator: Communicator) -> None:
    communicator.await_quiet("wake")
    if communicator.replica_bytes:
        communicator.reserve_replicas(communicator.replica_bytes)
    with communicator.channel.all_or_none("wake"):
        segments = communicator.scratch.allocate_reserved()
    if communicator.is_direct and not communicator.has_proxy:
        try:
            communicator.start_proxy("wake")
        except BaseException:
            communicator.endpoint.close_port()
            raise
    communicator.scratch.offer_reserved(segments)
    communicator.share_segments("wake")
    communicator.endpoint.set_asleep(False)
