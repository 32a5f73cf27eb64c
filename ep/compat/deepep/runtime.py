"""What a buffer holds. It learns its shapes only from calls, so it adds them on demand."""

import functools
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, NoReturn, TypeVar

import torch
from torch import Tensor

from ep._base.errors import InputError, PeerError
from ep.comm.group import Group
from ep.compat.deepep import routes
from ep.compat.deepep.streams import Streams, is_capturing
from ep.exchange.batch import Route
from ep.exchange.exchange import Exchange
from ep.exchange.settings import MAX_ALLOWANCE

TIMEOUT = 600.0
MASK_TIMEOUT = 100.0  # about DeepEP's
_Class = TypeVar("_Class", bound=type)


class Shape(NamedTuple):
    num_experts: int
    top_k: int
    hidden: int
    dtype: torch.dtype
    exact: bool = False


class Path(NamedTuple):
    """A route, and the exchange that it belongs to."""

    exchange: Exchange
    route: Route


def report_errors(path: Path) -> None:
    """Clients know of no `check`. Called after a launch, so that the peers are not left waiting."""
    if not path.route.static:
        return
    try:
        path.exchange.check(wait=False)
    except InputError as error:
        if path.exchange.group.device.type == "cpu":
            raise
        # Hosts run ahead of their GPUs, so each hears of it in another call. Ranks that caught the
        # error and went on would pair the wrong calls.
        ending = PeerError(f"the buffer is finished, since {error}", [path.exchange.group.rank])
        path.exchange._communicator.give_up(ending)
        raise


def refuse_unsupported(**used: object) -> None:
    for name, value in used.items():
        if isinstance(value, Tensor) or value:
            raise InputError(f"{name} is not supported by ep's deep_ep; leave it at its default")


def lacking(*names: str) -> Callable[[_Class], _Class]:
    """Gives a class those of DeepEP's methods that can only say that they are not supported."""

    def refuse(name: str, *arguments: object, **options: object) -> NoReturn:
        raise InputError(f"{name} is not supported by ep's deep_ep")

    def decorate(cls: _Class) -> _Class:
        for name in names:
            setattr(cls, name, staticmethod(functools.partial(refuse, f"{cls.__name__}.{name}")))
        return cls

    return decorate


def require_matrix(name: str, value: object) -> Tensor:
    if not isinstance(value, Tensor):
        raise InputError(f"{name} is a {type(value).__name__}; it must be a tensor")
    if value.ndim != 2:
        raise InputError(f"{name} has shape {list(value.shape)}; it must have two dimensions")
    return value


def as_group(comm: Any) -> Group:
    return comm if isinstance(comm, Group) else Group(comm)


class Runtime:
    def __init__(self, comm: Any, timeout: float | None = None, masks: bool = False) -> None:
        self.comm = comm
        self.group = as_group(comm)
        self.device = self.group.device
        self.streams = Streams(self.device)
        self._timeout = timeout or (MASK_TIMEOUT if masks else TIMEOUT)
        # By shape and by whether they are static. None is dropped, since a graph may use it.
        self._exchanges: dict[tuple[Shape, bool], list[Exchange]] = {}
        self._by_sms: dict[int | None, Exchange] = {}  # the first of each communicator
        self._closed = False
        # All calls then share one communicator, which a rank may fail to come to later. Its staging
        # buffers are sized for the first shape, so that is a large one.
        self.masking: Exchange | None = None
        if masks:
            largest = Shape(self.group.size, 8, 8192, torch.bfloat16, exact=True)
            self.masking = self._new_exchange(largest._asdict(), None, "mask")
            self._exchanges[largest, False] = [self.masking]

    def half_of_device(self) -> int:
        """SMs: enough to fill the memory's bandwidth, with room for other kernels."""
        if self.device.type == "cpu":
            return torch.get_num_threads()
        total: int = torch.cuda.get_device_properties(self.device).multi_processor_count
        return max(total // 4 * 2, 2)

    def local_experts(self, experts: int) -> int:
        if not isinstance(experts, int) or experts < 1 or experts % self.group.size:
            raise InputError(
                f"num_experts is {experts!r}; it must be a multiple of the {self.group.size} ranks"
            )
        return experts // self.group.size

    def exchange(
        self, shape: Shape, num_sms: int | None, max_tokens: int | None = None
    ) -> Exchange:
        """With `max_tokens`, one for static calls. Making it is collective and fixes `num_sms`."""
        key = shape, max_tokens is not None
        for exchange in self._exchanges.get(key, ()):
            if max_tokens is None or max_tokens <= (exchange.max_tokens or 0):
                return exchange
        self.require_set_up("a call of a new shape")
        self.local_experts(shape.num_experts)
        made = self._exchanges.setdefault(key, [])
        if made and max_tokens is not None:  # so that rising bounds make few of them
            max_tokens = max(max_tokens, 2 * (made[-1].max_tokens or 0))
        arguments = {**shape._asdict(), "max_tokens": max_tokens, "placement": None}
        if (first := self.masking or self._by_sms.get(self._sms(num_sms))) is None:
            exchange = self._new_exchange(arguments, num_sms, "raise")
        else:
            exchange = first._sibling(**arguments)
        made.append(exchange)
        return exchange

    def _sms(self, wanted: int | None) -> int | None:
        return (wanted or self.half_of_device()) if self.device.type == "cuda" else None

    def _new_exchange(
        self, arguments: dict[str, Any], num_sms: int | None, on_failure: Literal["raise", "mask"]
    ) -> Exchange:
        exchange = self._by_sms[self._sms(num_sms)] = Exchange(
            self.group,
            **arguments,
            num_sms=self._sms(num_sms),
            timeout=self._timeout,
            on_failure=on_failure,
            scratch_allowance=MAX_ALLOWANCE,  # clients expect room for the worst routing
        )
        return exchange

    def sms_of(self, exchange: Exchange) -> int | None:
        """What its communicator was asked for, which may be more than it got."""
        shared = (n for n, first in self._by_sms.items() if first._owner is exchange._owner)
        return next(shared, exchange.num_sms)

    def require_set_up(self, what: str) -> None:
        if self._closed:
            raise InputError("the buffer has been destroyed")
        if is_capturing(self.device):
            raise InputError(
                f"{what} has to set up with its peers, which a CUDA graph cannot capture; make the"
                " same call once before the capture"
            )

    def carrying(self, path: Path, hidden: int, dtype: torch.dtype) -> Path:
        """The same way, for rows of another length or type."""
        first = path.exchange
        if hidden == first.hidden and dtype is first.dtype:
            return path
        shape = Shape(first.num_experts, first.top_k, hidden, dtype, first.exact)
        exchange = self.exchange(shape, self.sms_of(first), first.max_tokens)
        return Path(exchange, routes.lend(path.route, exchange))

    def all_to_all(self, rows: Tensor) -> Tensor:
        """Sends row r of int32 [R, n] to rank r, without the host waiting."""
        ranks = self.group.size
        exchange = self.exchange(Shape(ranks, 1, rows.shape[1], torch.float32), 1, ranks)
        ids = torch.arange(ranks, device=self.device)[:, None]
        batch = exchange.dispatch(
            rows.view(torch.float32), ids, layout="rank", static=True, capacity=ranks
        )
        return batch.x.view(torch.int32)

    def close(self) -> None:
        self._closed, self._by_sms = True, {}
        while self._exchanges:
            for exchange in self._exchanges.popitem()[1]:
                exchange.close()
