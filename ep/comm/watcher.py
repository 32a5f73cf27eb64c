"""An exchange's thread that notices peers who leave, and answers roll calls for a busy rank."""

import collections
import select
import threading
import time
from collections.abc import Callable

from ep.comm.mesh import Mesh

# A remote rank's data takes another way than its hang-up, and may come after it.
GRACE_SECONDS = 1.0
_CHECK_MILLISECONDS = 20


class Watcher(threading.Thread):
    """Calls `on_gone(rank)` when a peer exits, leaves the channel or is cut off.

    For a rank on another node `on_hang_up(rank)` comes first, and `on_gone` after the grace. Once
    this rank has shut its sockets, all peers are gone. From the first that goes, `on_check` is
    called now and then.
    """

    def __init__(
        self,
        mesh: Mesh,
        on_gone: Callable[[int], None],
        on_hang_up: Callable[[int], None] | None,
        on_check: Callable[[], None],
    ) -> None:
        super().__init__(name="ep-watch", daemon=True)
        self._mesh = mesh
        self._on_gone, self._on_hang_up, self._on_check = on_gone, on_hang_up, on_check
        self._present = {rank: peer.socket.fileno() for rank, peer in mesh.peers.items()}

    def run(self) -> None:
        try:
            self._watch()
        finally:
            del self._on_gone, self._on_hang_up, self._on_check  # they hold the exchange's memory

    def _watch(self) -> None:
        mesh, present, poller = self._mesh, self._present, select.poll()
        for descriptor in present.values():
            poller.register(descriptor, select.POLLIN)
        in_grace: collections.deque[tuple[float, int]] = collections.deque()
        while present or in_grace:
            all_here = len(present) == len(mesh.peers)
            poller.poll(None if all_here else _CHECK_MILLISECONDS)
            with mesh.lock:
                mesh.pump()
                leaving = [rank for rank in present if mesh.is_shut or mesh.has_left(rank)]
            for rank in leaving:
                poller.unregister(present.pop(rank))
                if mesh.is_shut or not mesh.peers[rank].is_remote:
                    self._on_gone(rank)
                    continue
                in_grace.append((time.monotonic() + GRACE_SECONDS, rank))
                if self._on_hang_up is not None:
                    self._on_hang_up(rank)
            while in_grace and (mesh.is_shut or in_grace[0][0] <= time.monotonic()):
                self._on_gone(in_grace.popleft()[1])
            if not all_here:
                self._on_check()
