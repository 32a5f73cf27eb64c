"""The parameters of this rank's experts: their making, quantising, saving and loading.

H hidden, I intermediate, E experts, L experts on this rank.
"""

import contextlib
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor, nn

from ep._base.errors import InputError, require_bool
from ep._base.torch_private import FSDP_MARK, parameter_table
from ep.balance import replicas
from ep.balance.table import PlacementTable
from ep.exchange.exchange import Exchange
from ep.exchange.tensors import require_tensor
from ep.moe.operands import Projection
from ep.nn import arguments, data_parallel, loading
from ep.nn.expert_view import ExpertView
from ep.nn.formats import DEFAULT_GROUP, Part, Quantization, choose_quantization, require_precision
from ep.nn.partial_state import name_experts
from ep.nn.precision import DefaultDtype
from ep.nn.rebalancing import mark_spread


class ExpertWeights(DefaultDtype):
    """Quantised weights are parameters too, without a gradient, so that whatever sets an expert's
    parameters apart from the rest of a model finds them."""

    # Of the first projection's names, a layer has those that its activation calls for.
    gate_up_proj: nn.Parameter
    up_proj: nn.Parameter
    down_proj: nn.Parameter
    gate_up_proj_bias: nn.Parameter | None
    up_proj_bias: nn.Parameter | None
    down_proj_bias: nn.Parameter | None
    _placement: PlacementTable
    is_parallel = False  # after `ep.parallelize`, whose parameters are DTensors [E, ...]
    was_loaded = False
    precision: str | None = None
    _mean_over = 0  # the ranks over which a call makes its weights' gradients means, if any

    def __init__(
        self,
        exchange: Exchange,
        intermediate: int,
        up: tuple[str, int],
        bias: bool,
        quantization: Quantization | None,
        device: arguments.Device,
        dtype: torch.dtype | None,
    ) -> None:
        super().__init__(exchange, dtype)
        require_bool("bias", bias)
        arguments.require_dtype(dtype)
        self.intermediate, self._up, self._quantization = intermediate, up, quantization
        self._set_exchange(exchange)
        for part in (*self._stored[0], *self._stored[1], *self._biases):
            parameter = None
            if part.dtype is not None:
                parameter = _frozen(part, arguments.choose_device(exchange, device))
            elif bias or part not in self._biases:
                parameter = arguments.empty_parameter(exchange, part.shape, device, dtype)
            self.register_parameter(part.name, parameter)
        self.register_state_dict_post_hook(name_experts)
        self.reset_parameters()

    def _set_exchange(self, exchange: Exchange) -> None:
        self.exchange, self._row_dtype, self._device = (
            exchange,
            exchange.dtype,
            exchange.group.device,
        )
        group = exchange.group
        mark_spread(self, PlacementTable(exchange.placement, group.rank, group.size, group.device))
        experts, hidden = len(exchange.local_experts), exchange.hidden
        self._projections = (
            Part(self._up[0], (experts, self._up[1], hidden)),
            Part("down_proj", (experts, hidden, self.intermediate)),
        )
        self._biases = tuple(Part(f"{p.name}_bias", p.shape[:2]) for p in self._projections)
        self._set_format(self._quantization)
        replicas.reserve(exchange._experts_layer, self._up[1], self.intermediate)

    @property
    def rank_load(self) -> Tensor:
        return self._placement.rank_load

    @property
    def local_experts(self) -> list[int]:
        return self._placement.local_experts

    def _any_exchange(self) -> Exchange:
        return self.exchange

    def _expert_tensors(self) -> dict[str, Tensor]:
        return data_parallel.expert_tensors(self)

    def _set_format(self, quantization: Quantization | None) -> None:
        self._quantization = quantization
        self._stored = tuple(
            (plain,) if quantization is None else quantization.parts(plain)
            for plain in self._projections
        )

    @property
    def weight_format(self) -> str | None:
        return None if self._quantization is None else self._quantization.format

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """As `nn.Linear` does. One draw from torch's generator seeds each expert by its number."""
        seed = int(torch.randint(1 << 31, (), device="cpu"))
        first = getattr(self, self._stored[0][0].name)
        if first.is_meta:
            return
        generators = [
            torch.Generator(first.device).manual_seed(seed + expert)
            for expert in self.local_experts
        ]
        bounds = [plain.shape[2] ** -0.5 for plain in self._projections]
        for plain, parts, bound in zip(self._projections, self._stored, bounds, strict=True):
            self._draw(parts, plain.shape[1:], bound, generators)
        for bias, bound in zip(self._biases, bounds, strict=True):
            if getattr(self, bias.name) is not None:
                self._draw((bias,), bias.shape[1:], bound, generators)

    def apply(self, fn: Callable[[nn.Module], None]) -> Self:
        """`fn` draws other random numbers on each rank, or one seed would repeat the experts.

        The activation is common to all ranks, and so are the numbers that are drawn afterwards.
        """
        group = self.exchange.group
        for name, child in self.named_children():
            if name == "activation":
                child.apply(fn)
        seed = int(torch.randint(1 << 31, (), device="cpu")) + group.rank
        with torch.random.fork_rng([group.device] if group.device.type == "cuda" else []):
            torch.default_generator.manual_seed(seed)
            if group.device.type == "cuda":
                torch.cuda.default_generators[group.device.index].manual_seed(seed)
            for name, child in self.named_children():
                if name != "activation":
                    child.apply(fn)
            fn(self)
        return self

    def _draw(
        self,
        parts: tuple[Part, ...],
        shape: tuple[int, ...],
        bound: float,
        generators: list[torch.Generator],
    ) -> None:
        with contextlib.ExitStack() as stack:
            stored = (getattr(self, part.name) for part in parts)
            fillings = (
                data_parallel.filling(each, own_experts=self.is_parallel) for each in stored
            )
            values, *scales = map(stack.enter_context, fillings)
            dtype = self.exchange.dtype if scales else values.dtype
            for local, generator in enumerate(generators):
                drawn = values.new_empty(shape, dtype=dtype)
                drawn.uniform_(-bound, bound, generator=generator)
                if scales and self._quantization is not None:
                    drawn, scales[0][local] = self._quantization.quantize(drawn)
                values[local] = drawn

    @torch.no_grad()
    def quantize_weights(self, weight_format: str, group: int = DEFAULT_GROUP) -> Self:
        """Replaces the weights with frozen "fp8", "int4" or "mxfp4" ones. It does not communicate.

        Args:
            group: the inputs that share a scale: 32, 64 or 128 for int4. Others have one size.
        """
        chosen = choose_quantization(
            self.exchange, self.intermediate, weight_format, group, "group"
        )
        require_precision(self.precision, self.exchange, chosen.format)
        if self.is_parallel:
            raise InputError("the weights are DTensors; quantise them before ep.parallelize")
        if self._quantization is not None:
            raise InputError(f"the weights are {self.weight_format} already; they must be plain")
        made: dict[str, nn.Parameter] = {}
        for plain in self._projections:  # nothing changes until all have been made
            weights = getattr(self, plain.name)
            if plain.name not in parameter_table(self):
                raise InputError(f"{plain.name} is parametrized; it must be a plain parameter")
            require_tensor(plain.name, weights, plain.shape, None, weights.device)
            parts = chosen.parts(plain)
            values, scales = (_frozen(part, weights.device) for part in parts)
            for local in range(0 if weights.is_meta else len(weights)):
                values[local], scales[local] = chosen.quantize(weights[local])
            made |= {parts[0].name: values, parts[1].name: scales}
        for plain in self._projections:
            delattr(self, plain.name)
        for name, parameter in made.items():
            self.register_parameter(name, parameter)
        self._set_format(chosen)
        return self

    def _projection(self, number: int) -> Projection:
        """In the exchange's dtype, unless they are quantised or will be. Autograd casts back."""
        parts, bias, table = self._stored[number], self._biases[number], parameter_table(self)
        has_bias = (
            table[bias.name] if bias.name in table else getattr(self, bias.name)
        ) is not None
        return Projection(
            self._checked(parts[0], table),
            self._checked(parts[1], table) if len(parts) > 1 else None,
            self._checked(bias, table).contiguous() if has_bias else None,
        )

    def _checked(self, part: Part, table: dict[str, Tensor]) -> Tensor:
        name, shape, dtype = part
        # Every forward call comes here. `getattr` and `require_tensor` take microseconds.
        value = table[name] if name in table else getattr(self, name)
        if (
            type(value) is nn.Parameter
            and value.dtype is (dtype or self._row_dtype)
            and value.layout is torch.strided
            and value.shape == shape
            and value.device == self._device
            and not self._mean_over
        ):
            return value if dtype is None else value.contiguous()
        if self._mean_over:
            value = data_parallel.local_view(value, self._mean_over)
        require_tensor(name, value, shape, None if dtype is None else (dtype,), self._device)
        if dtype is not None:
            return value.contiguous()
        if value.dtype is self._row_dtype:
            return value
        if not arguments.is_plain(value.dtype):
            raise InputError(
                f"{name} has dtype {value.dtype}; it must have 16 bits or more. Smaller weights"
                " need scales, and a weight_format"
            )
        return value if self.precision and len(shape) == 3 else value.to(self._row_dtype)

    def _exact_names(self) -> list[str]:
        return [part.name for parts in self._stored for part in parts if part.dtype is not None]

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Quantised values and their scales move with the module, but are never cast."""
        exact = [getattr(self, name) for name in self._exact_names()]

        def apply(tensor: Tensor) -> Tensor:
            if any(tensor is parameter for parameter in exact):
                trial = fn(torch.empty(0, dtype=tensor.dtype, device=tensor.device))
                if trial.dtype is not tensor.dtype:
                    return tensor.to(trial.device)
            return fn(tensor)

        super()._apply(apply, recurse)
        return self

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        """Rewrites this module's copy of the dictionary to hold shards, and lets torch load it."""
        self.was_loaded = True
        try:
            loading.take_shards(self, state_dict, prefix, missing_keys)
        except InputError as fault:
            error_msgs.append(str(fault))
            return
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            if name.isdecimal() and int(name) in self.local_experts:
                return ExpertView(self, int(name))
            return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        # FSDP marks the module last, when it has sharded the adapters and parametrized weights.
        if name == FSDP_MARK and not self.is_parallel:
            for key, tensor in data_parallel.expert_tensors(self).items():
                data_parallel.refuse_mixing_by_fsdp(key, tensor, self.exchange)
        if isinstance(value, Tensor) and not self.is_parallel:
            data_parallel.refuse_mixing_by_fsdp(name, value, self.exchange)
        # torch would add it as one more parameter, which no call reads.
        if isinstance(value, nn.Parameter) and (
            fault := loading.find_other_format(self, (name,), "")
        ):
            raise InputError(fault)
        super().__setattr__(name, value)


def _frozen(part: Part, device: arguments.Device) -> nn.Parameter:
    return nn.Parameter(torch.empty(part.shape, dtype=part.dtype, device=device), False)
