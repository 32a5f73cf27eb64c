"""The connection to the peers and its memory, which the layers of an exchange share.

Its native base, in csrc/bindings/communicator.h, runs the calls and comes here for what is rare.
"""

import contextlib
import os
import threading
import warnings
import weakref
from collections.abc import Iterator
from typing import NoReturn, Self

import torch
import torch.distributed as dist

from ep import _core
from ep._base import backends
from ep._base.errors import Error, InputError, PeerError, name_ranks
from ep._core import Status
from ep.comm import fabric
from ep.comm.channel import GRACE_SECONDS, Channel
from ep.comm.group import Group
from ep.comm.masks import RankMasks, patience
from ep.exchange import failures, switch
from ep.exchange.memory import segments, sharing
from ep.exchange.memory.arena import Arena
from ep.exchange.memory.replicas import ReplicaMemory
from ep.exchange.memory.scratch import Scratch
from ep.exchange.pending import SideStream
from ep.exchange.settings import MAX_ROWS, Settings

_DRAIN_SECONDS = 30.0
# Up to here, a GPU copies a result out of the scratch sooner than the host takes it from the arena.
_SMALLEST_VISIBLE_BYTES = 1 << 20
# Fewer rows take less time than their replica's reading of its weights.
LEAST_REPLICA_ROWS = {"cpu": 16, "cuda": 256}


class Communicator(_core.Communicator):
    """Collective work outside the native calls runs inside `with communicator:`."""

    def __init__(
        self,
        group: Group,
        channel: Channel,
        first: Settings,
        num_sms: int,
        timeout: float,
        arena_limit: int,
    ) -> None:
        self.group, self.channel, self.device = group, channel, group.device
        self.num_sms, self.timeout = num_sms, timeout
        self.platform = backends.platform_of(self.device)
        self._backend = backends.load_backend(self.platform)
        # Without a process group, `ep.parallelize` may yet make one.
        may_use_nccl = not dist.is_initialized() or "nccl" in dist.get_backend_config()
        config = _core.EndpointConfig(
            switch.layer_config(self.platform, first),
            device=self.device.index or 0,
            rank=group.rank,
            ranks=group.size,
            blocks=num_sms,
            timeout=patience(timeout) if first.masks else timeout,
            nodes=first.nodes,
            # Leaving room for NCCL costs ranks that share a GPU up to 4%.
            ranks_on_device=group._ranks_on_device if may_use_nccl else 1,
            masks=first.masks,
        )
        with torch.inference_mode(False):  # the kernels write these
            self.waited = torch.zeros(group.size, dtype=torch.int64, device=self.device)
            self.active = torch.ones(group.size, dtype=torch.bool, device=self.device)
        config.report_to(self.waited, self.active)
        self.endpoint = self._backend.create_endpoint(config)
        self.table = table = segments.SegmentTable(self.endpoint.flags())
        self.arena = Arena(self._backend, self.device, table, arena_limit)
        self.side_stream = SideStream(self.device)
        self.layer_settings = [first]  # by their numbers
        self.scratch = Scratch(table, self._new_segment)
        self.failure: PeerError | None = None
        self.is_closed = self.is_asleep = False
        self.is_new = group._is_new  # until it is admitted
        self._proxy: fabric.Proxy | None = None
        self.is_direct = False  # the staging buffers lie in device memory, on all ranks
        self.lock = threading.RLock()
        self._owner = os.getpid()
        gpu = -1 if self.device.type == "cpu" else self.device.index
        super().__init__(self.endpoint, gpu, self.lock, table.spans, table.unshared, table.retired)
        self.smallest_visible_bytes = 0 if gpu < 0 else _SMALLEST_VISIBLE_BYTES
        self.masks = first.masks
        # An owner that dies while it sends would leave a replica with half its weights.
        self.least_replica_rows = MAX_ROWS if self.masks else LEAST_REPLICA_ROWS[self.device.type]
        self.replica_bytes = 0
        self.replica_memories: list[ReplicaMemory] = []  # graphs may still use all but the last
        self.gemm_sms: int | None = None  # only a benchmark limits them, to model a smaller GPU
        self.own_sms: int | None = None  # this rank's share of its GPU
        self.call_sms = 1  # of a call that runs beside a GEMM
        if gpu >= 0:
            share = torch.cuda.get_device_properties(gpu).multi_processor_count
            share //= group._ranks_on_device
            self.has_links = group._ranks_on_device < group.size or first.node_count > 1
            self.transfer_sms = max(min(share // 4, num_sms), 1)
            self.own_sms, self.call_sms = max(share, 2), max(min(share // 6, num_sms), 1)

    def connect(self, phase: str) -> None:
        if self.layer_settings[0].node_count > 1:
            self.start_proxy(phase)
        elif self.group._network is None:  # or else the node's hosts have no memory in common
            flags = self.new_launch_flags(self.channel, phase)
            self.use_launch_flags(flags, self.group.rank, self.group.size)
        if self.masks:
            self.start_masks()
            self.warns_of_masks = self.is_new
        else:
            self.channel.watch(self.endpoint.mark_gone, self._forget, self.endpoint.failure)

    def _forget(self, rank: int) -> None:
        if (proxy := self._proxy) is not None:
            proxy.forget(rank)

    @property
    def has_proxy(self) -> bool:
        return self._proxy is not None

    def new_launch_flags(self, channel: Channel, phase: str) -> _core.Segment:
        return sharing.share_host_memory(channel, channel.size * _core.LAUNCH_FLAG_BYTES, phase)

    def start_proxy(self, phase: str) -> None:
        own = self.group._network
        assert own is not None
        if not self.channel.peers:  # it has yet to be admitted, and its kernels run alone
            self.endpoint.open_port(None)
            return
        network = own.beside([each.value for each in self.channel.all_gather(own.obstacle, phase)])
        if network != own:  # only an admitted rank can differ
            warnings.warn(f"ep: {network.summary}", RuntimeWarning, stacklevel=2)
        self.is_direct = network.is_direct
        try:
            with self.channel.all_or_none(phase):
                proxy = fabric.Proxy(network, self._open_port())
                self._proxy, address = proxy, proxy.address()
            addresses = [message.value for message in self.channel.all_gather(address, phase)]
            with self.channel.all_or_none(phase):
                proxy.connect(addresses)
        except Error:
            self.stop_proxy()
            raise
        for rank in self.masked_ranks:
            proxy.forget(rank)

    def _open_port(self) -> _core.Port:
        if not self.is_direct:
            return self.endpoint.open_port(None)
        index, size = self.device.index or 0, self.endpoint.staging_bytes()
        return self.endpoint.open_port(
            self.arena.with_memory(size, lambda: self._backend.create_device_buffers(index, size))
        )

    def free_staging_buffers(self, phase: str) -> None:
        """Until `start_proxy`. Collective, while no kernel runs."""
        if self._proxy is not None:
            self._proxy.settle(min(self.timeout / 2, _DRAIN_SECONDS))
        self.channel.all_gather(None, phase)  # a write to a closed proxy would count as a failure
        self.stop_proxy()
        self.endpoint.close_port()

    def start_masks(self) -> None:
        def on_change() -> None:
            self.warns_of_masks = True
            self.is_usable &= not (self.channel.masks and self.channel.masks.eviction)

        channel, kernels = self.channel, self.endpoint.masks()
        self.active.fill_(True)[self.masked_ranks] = False
        with channel.plane.lock:
            channel.masks = RankMasks(
                channel, kernels, self.endpoint.epoch(), self.timeout, on_change, self._forget
            )

    @property
    def masked_ranks(self) -> list[int]:
        return [rank for rank in range(self.group.size) if self.channel.is_masked(rank)]

    def warn_of_masks(self) -> None:
        self.warns_of_masks = False
        if masked := self.masked_ranks:  # or else it is this rank that is out
            warnings.warn(
                f"ep: the exchange goes on without {name_ranks(masked)}. It skips the slots of any"
                " experts that no active rank holds, which exchange.lost_experts lists",
                RuntimeWarning,
                stacklevel=2,
            )

    def add_layer(self, settings: Settings) -> int | None:
        """Gives its number, unless the flags or the staging buffers are too small for it."""
        number = self.endpoint.add_layer(switch.layer_config(self.platform, settings))
        if number is not None:
            self.layer_settings.append(settings)
        return number

    def __enter__(self) -> Self:
        self.lock.acquire()
        try:
            self.check()
        except BaseException:
            self.lock.release()
            raise
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None:
            self.left_call(error)
        self.lock.release()

    @contextlib.contextmanager
    def beside_gemms(self) -> Iterator[None]:
        """The calls within it keep to the few SMs that fill a link."""
        with self.lock:
            if self.is_closed:
                self.check()
            self.endpoint.limit_blocks(self.call_sms)
            try:
                yield
            finally:
                self.endpoint.limit_blocks(self.num_sms)

    def left_call(self, error: BaseException) -> None:
        # Any other `Error` was raised by all ranks together, which leaves them in step.
        if isinstance(error, PeerError):
            self.give_up(error)
        elif not isinstance(error, Error):
            message = f"this rank left an earlier call through {type(error).__name__}"
            self.give_up(PeerError(message, [self.group.rank]))

    def give_up(self, error: PeerError) -> None:
        if self.failure is None:
            self.failure, self.is_usable = PeerError(str(error), error.ranks), False
            self.channel.leave(error)  # so that peers who wait for this rank hear the cause at once

    def check(self) -> None:
        if self.is_closed:
            raise InputError("the exchange is closed")
        self._notice_failure()
        if self.failure is not None:
            raise PeerError(str(self.failure), self.failure.ranks)
        if self.is_asleep:
            raise InputError("the exchange is asleep; call wake() first")
        if self.warns_of_masks:  # as after a graph's replay
            self.warn_of_masks()
        if self.warns_of_chunks and self.endpoint.chunks():
            self.warns_of_chunks = False
            warnings.warn(
                f"ep: a rank's {self.scratch_bytes:,} bytes of scratch could not hold all that came"
                f" to it, so a call took {self.endpoint.chunks()} steps, which is slower. To avoid"
                " that, raise the exchange's scratch_allowance",
                RuntimeWarning,
                stacklevel=2,
            )

    def has_failed(self) -> bool:
        if not self.is_closed:
            self._notice_failure()
        return self.failure is not None or (not self.is_closed and self.channel.has_lost_a_peer)

    def _notice_failure(self) -> None:
        if self.channel.masks is not None and self.channel.masks.eviction is not None:
            self.give_up(self.channel.masks.eviction)
        if self.failure is not None or (found := self.endpoint.failure()) is None:
            return
        phase = failures.PHASE_NAMES[found.at.phase]
        if found.status is Status.LOST:
            cause = self._proxy.problem if self._proxy else lambda rank: None
            self.give_up(self.channel.explain_gone(found.ranks, phase, cause))
        elif found.status is Status.TIMEOUT:
            progress = failures.describe_progress(found, self.group.size, self._proxy is not None)
            self.give_up(self.channel.explain_late(found.ranks, phase, self.timeout, progress))
        else:
            self.give_up(failures.explain_failure(found, self.group.rank))

    def raise_deferred(self) -> None:
        """The error of an earlier static call, if there is one."""
        if found := self.endpoint.take_refusal():
            settings = self.layer_settings[found.layer]
            cause = failures.explain_cause(found.cause, found.value, found.limit, settings)
            raise InputError(f"an earlier static call failed on rank {found.rank}: {cause}")

    def settle(self, status: Status, phase: str, problem: Exception | None) -> None:
        """Acts on a status other than OK. If this returns, the kernel is to be launched again."""
        self.check()
        if status is Status.SHARE:
            self.share_segments(phase)
        elif status is Status.DEFERRED:  # static peers hold no vote
            if problem is None:
                self.raise_deferred()
                raise InputError(f"{phase} failed on another rank")
            if isinstance(problem, Error):
                raise problem
            # Only an `Error` says that the peers have heard of it.
            raise Error(f"{type(problem).__name__}: {problem}") from problem
        elif status is Status.REFUSED:
            try:
                self.raise_deferred()
            except InputError as earlier:
                problem = problem or earlier
            self.channel.vote(problem, phase)
            raise Error(f"{phase} failed on a rank that has been masked since")

    def refuse_capture(self) -> NoReturn:
        raise InputError(
            "this call waits for its peers, so a CUDA graph cannot capture it; dispatch with"
            " static=True"
        )

    def synchronize(self) -> None:
        self.endpoint.synchronize()
        if self.endpoint.was_captured():  # a graph may be replaying on any stream
            torch.cuda.synchronize(self.device)
        if self.channel.masks is not None:  # the peers may have written over what they read
            self.channel.masks.catch_up()

    def share_segments(self, phase: str) -> None:
        sharing.share_segments(self.channel, self.endpoint, self.table, self.device, phase)
        self.arena.drop_released()

    def grow_scratch(self, size: int) -> tuple[int, int, int]:
        return self.scratch.grow(size)

    def retire_grown_scratch(self) -> None:
        self.scratch.retire_grown()
        self.forget_scratch()

    def await_quiet(self, phase: str) -> list[int]:
        """Gives the active ranks, once no kernel runs on any. Collective, within `with self`."""
        if self.is_capturing():
            raise InputError(f"{phase} waits for its peers, so a CUDA graph cannot capture it")
        self.synchronize()
        self.check()
        messages = self.channel.all_gather(None, phase)
        return [rank for rank, message in enumerate(messages) if not message.is_stand_in]

    def reserve_replicas(self, size: int) -> None:
        """So many bytes for their weights, and as many for their gradients. Collective."""
        phase = "taking memory for replicas"
        with self:
            size = max(message.value for message in self.channel.all_gather(size, phase))
            if self.replica_memories and size <= self.replica_memories[-1].size:
                return
            with self.channel.all_or_none(phase):
                stream = backends.current_stream(self.device)
                with torch.inference_mode(False):
                    memory = self.arena.empty((2 * size,), torch.uint8, stream)
                if (address := self.table.address_of(memory.data_ptr())) is None:
                    raise Error(
                        f"the replicas need {2 * size:,} bytes that peers can see, which the arena"
                        " cannot give; raise max_arena_bytes, or lower replicas"
                    )
            self.share_segments(phase)
            addresses = [message.value for message in self.channel.all_gather(address, phase)]
            if not self.endpoint.was_captured():
                self.synchronize()  # peers have written their last weights by then
                self.channel.all_gather(None, phase)  # and have read their last gradients
                self.replica_memories.clear()
            self.replica_memories.append(ReplicaMemory(memory, addresses))
            self.replica_bytes = size

    def _new_segment(self, size: int) -> _core.Segment:
        index = self.device.index or 0
        return self.arena.with_memory(
            size, lambda: self._backend.create_segment(index, max(size, 1))
        )

    @property
    def scratch_bytes(self) -> int:
        return self.scratch.size

    def close(self) -> None:
        if os.getpid() != self._owner:  # a forked worker must not end its parent's exchange
            return
        with self.lock, contextlib.ExitStack() as closing:
            if self.is_closed:
                return
            self.is_closed, self.is_usable = True, False
            for step in (self._release, self.channel.close, self._close_proxy):  # the last first
                closing.callback(step)
            self.synchronize()  # peers may still need the last kernel
            self.endpoint.void_graphs()
            self._notice_failure()  # or peers would blame this rank

    def close_unless_captured(self) -> None:
        """A graph may outlive the exchange. To learn of its end would cost each replay 4 µs."""
        if not self.is_closed and self.endpoint.was_captured():
            weakref.finalize(self, self.close)  # which holds it until the program exits
        else:
            self.close()

    def stop_proxy(self, seconds: float = 0.0) -> None:
        if self._proxy is not None:
            proxy, self._proxy = self._proxy, None
            proxy.close(seconds)

    def _close_proxy(self) -> None:
        """Other nodes may still need its last writes; after a failure, to learn the same cause."""
        failed = self.failure or self.endpoint.failure()
        self.stop_proxy(GRACE_SECONDS if failed else min(self.timeout, _DRAIN_SECONDS))

    def _release(self) -> None:
        self.release()
        self.replica_memories = []
        self.channel.masks = None
        del self.endpoint, self.arena, self.table, self.scratch
