"""Finds a layer's experts in a checkpoint that has another layout or format than the layer."""

import functools
import re
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from ep._base.errors import InputError
from ep.gemm.activations import Activation
from ep.nn import conversion, numbering
from ep.nn.conversion import Matrix
from ep.nn.formats import FORMATS, Part

if TYPE_CHECKING:
    from ep.nn.weights import ExpertWeights

# The gate's, the other's and the down projection's names, in checkpoints with a Linear for each.
_LINEARS = (("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2"))
_OF_A_LINEAR = re.compile(rf"(\d+)\.({'|'.join(_LINEARS[0] + _LINEARS[1])})\.(\w+)")
_VALUES, _SCALES = ("weight", "weight_packed"), ("weight_scale_inv", "weight_scale", "scale")
WITHOUT_EFFECT = ("weight_shape", "input_scale", "activation_scale")  # rows get their own scales
# What follows a projection's name in the keys of its values and its scales.
_GPT_OSS, _TRANSFORMERS = ("_blocks", "_scales"), ("", "_scale_inv")

# Gives some of an expert's tensors by the layer's names. All checks came before.
Conversion = Callable[[], dict[str, Tensor]]


class Stored(NamedTuple):
    """One matrix of one expert."""

    matrix: Matrix
    keys: list[str]  # of its values and any scales, which may be those of all experts
    linear: str = ""  # how the keys of its Linear start, if it has one
    is_transposed: bool = False


class Checkpoint:
    """`keys` are those that it reads, on this rank or on another. Biases may be among them."""

    def __init__(self, layer: "ExpertWeights", entries: Mapping[str, Any], prefix: str) -> None:
        self._layer, self._entries, self._prefix = layer, entries, prefix
        self._targets = numbering.stacked_tensors(layer)
        activation = getattr(layer, "activation", None)
        self._activation = activation if isinstance(activation, Activation) else None
        self._names = [key.removeprefix(prefix) for key in entries if key.startswith(prefix)]
        self._linears = [m for name in self._names if (m := _OF_A_LINEAR.fullmatch(name))]
        self._suffixes = {} if self._linears else dict(self._other_forms())
        self.keys = [prefix + match[0] for match in self._linears]
        for plain, suffixes in self._suffixes.items():
            own = re.compile(rf"(\d+\.)?{plain.name}({'|'.join(suffixes)})")
            self.keys += (prefix + name for name in self._names if own.fullmatch(name))

    def targets(self) -> list[str]:
        """The layer's names for what it fills."""
        layer, names = self._layer, list[str]()
        for plain, parts, bias in zip(
            layer._projections, layer._stored, layer._biases, strict=True
        ):
            if self._linears or plain in self._suffixes:
                names += (part.name for part in (*parts, *[bias] * bool(self._linears)))
        return [own for own in map(self._own_name, names) if own in self._targets]

    def conversions(self) -> list[tuple[int, Conversion]]:
        """For this rank's experts. Raises `InputError` unless all of them can be loaded."""
        layer = self._layer
        self._require_fitting()
        target = self._targets[self.targets()[0]]
        return [
            (expert, self._conversion(expert, number))
            for expert in numbering.held_experts(layer, target)
            for number in range(len(layer._projections))
            if self.holds(number)
        ]

    def _own_name(self, name: str) -> str:
        return name if name in self._targets else f"parametrizations.{name}.original"

    def _first_key(self, name: str) -> str | None:
        numbered = (f"{expert}.{name}" for expert in range(self._layer.exchange.num_experts))
        keys = (self._prefix + own for own in (name, *numbered))
        return next(filter(self._entries.__contains__, keys), None)

    def _other_forms(self) -> Iterator[tuple[Part, tuple[str, ...]]]:
        """Each projection that is not in the layer's form, with the suffixes of its keys."""
        layer = self._layer
        ours = [(f"_{other}", "_scale") for other in FORMATS if layer.weight_format is None]
        for plain in layer._projections:
            for suffixes in (_GPT_OSS, _TRANSFORMERS, *ours):
                if self._first_key(plain.name + (suffixes[0] or suffixes[1])):
                    yield plain, suffixes
                    break
            else:
                if self._first_key(plain.name) and (layer.weight_format or self._is_transposed):
                    yield plain, ("",)

    @functools.cached_property
    def _is_transposed(self) -> bool:
        """One of the two projections may be square, so the other tells."""
        for plain in self._layer._projections:
            value = self._entries.get(self._first_key(plain.name) or "")
            if isinstance(value, Tensor) and plain.shape[1] != plain.shape[2]:
                return tuple(value.shape[-2:]) == plain.shape[:0:-1]
        return False

    def _require_fitting(self) -> None:
        """What all ranks find alike."""
        layer, prefix, total = self._layer, self._prefix, self._layer.exchange.num_experts
        has_biases = self._own_name("down_proj_bias") in self._targets
        used = set(self._linear_names(0) + self._linear_names(1)) if self._linears else ()
        for match in self._linears:
            key, (expert, linear, field) = prefix + match[0], match.groups()
            if int(expert) >= total:
                raise InputError(f"{key} was given, but the layer has {total} experts")
            if linear not in used:
                raise InputError(f"{key} was given; the layer's are {', '.join(sorted(used))}")
            if field == "bias" and not has_biases:
                raise InputError(f"{key} was given; make the layer with bias=True")
            if field not in (*_VALUES, *_SCALES, *WITHOUT_EFFECT, "bias"):
                raise InputError(
                    f"{key} was given, which ep cannot apply; the weights must be plain, FP8, MXFP4"
                    " or symmetric int4 without reordering"
                )
        if self._is_transposed or _GPT_OSS in self._suffixes.values():
            if not has_biases and (bias := self._first_key("down_proj_bias")):
                raise InputError(f"{bias} was given; make the layer with bias=True")
            if absent := [p.name for p in layer._projections if p not in self._suffixes]:
                raise InputError(f"{self.keys[0]} was given without {prefix}{absent[0]}")
        in_halves = self._activation is not None and not self._activation.interleaved
        if in_halves and _GPT_OSS in self._suffixes.values():
            raise InputError(
                f"{self.keys[0]} is gpt-oss's, whose gate and up alternate; make the layer with"
                " activation=ep.gemm.Activation('clamped_glu', interleaved=True)"
            )

    def _linear_names(self, projection: int) -> tuple[str, ...]:
        gate, up, down = _LINEARS[self._linears[0][2] in _LINEARS[1]]
        is_gated = self._layer._projections[0].name == "gate_up_proj"
        return (down,) if projection else (gate, up) if is_gated else (up,)

    @property
    def is_interleaved(self) -> bool:
        return self._activation is not None and self._activation.interleaved

    def holds(self, projection: int) -> bool:
        """Whether it has that in another form than the layer's."""
        return bool(self._linears) or self._layer._projections[projection] in self._suffixes

    def stored(self, expert: int, projection: int) -> list[Stored]:
        """A gate's matrix and its partner's, or one that has all outputs."""
        plain = self._layer._projections[projection]
        if not self._linears:
            return [self._of_stack(expert, plain)]
        heads = [f"{self._prefix}{expert}.{name}." for name in self._linear_names(projection)]
        shape = plain.shape[1] // len(heads), plain.shape[2]
        return [self._of_linear(head, shape) for head in heads]

    def _conversion(self, expert: int, projection: int) -> Conversion:
        layer, stored = self._layer, self.stored(expert, projection)
        bias, interleaved = self._own_name(layer._biases[projection].name), self.is_interleaved
        matrices, biases = [each.matrix for each in stored], []
        if self._linears and bias in self._targets:
            outputs = layer._projections[projection].shape[1] // len(stored)
            biases = [self._bias(f"{each.linear}bias", outputs) for each in stored]
        names = [self._own_name(part.name) for part in layer._stored[projection]]
        dtype = self._targets[names[0]].dtype
        convert = conversion.prepare(
            matrices, interleaved, layer._quantization, dtype, layer._device
        )

        def converted() -> dict[str, Tensor]:
            tensors = dict(zip(names, convert(), strict=True))
            return tensors | ({bias: conversion.joined(biases, interleaved)} if biases else {})

        return converted

    def _tensor(self, key: str) -> Tensor:
        if key not in self._entries:
            raise InputError(f"Missing key: there is no {key}; all of an expert must be given")
        if not isinstance(value := self._entries[key], Tensor):
            raise InputError(f"{key} is a {type(value).__name__}; it must be a tensor")
        return value

    def _bias(self, key: str, outputs: int) -> Tensor:
        return conversion.require_plain(key, self._tensor(key), (outputs,))

    def _of_linear(self, head: str, shape: tuple[int, int]) -> Stored:
        values, scales = (
            [head + field for field in fields if head + field in self._entries]
            for fields in (_VALUES, _SCALES)
        )
        if len(twice := max(values, scales, key=len)) > 1:
            raise InputError(f"{twice[0]} and {twice[1]} are both given; only one may be")
        keys = (values or [f"{head}weight"]) + scales
        return Stored(
            conversion.read([(key, self._tensor(key)) for key in keys], shape), keys, head
        )

    def _of_stack(self, expert: int, plain: Part) -> Stored:
        suffixes = self._suffixes[plain]
        found = [self._of_expert(expert, plain.name + suffix) for suffix in suffixes]
        key, values = found[0]
        if suffixes == _GPT_OSS and values.dim() == 3:
            found[0] = key, values.flatten(1)
        elif len(found) == 1 and self._is_transposed:
            weights = conversion.require_plain(key, values, plain.shape[:0:-1]).mT
            return Stored(Matrix(key, weights), [key], is_transposed=True)
        return Stored(
            conversion.read(found, (plain.shape[1], plain.shape[2])), [key for key, _ in found]
        )

    def _of_expert(self, expert: int, name: str) -> tuple[str, Tensor]:
        whole, numbered = self._prefix + name, f"{self._prefix}{expert}.{name}"
        if numbered in self._entries or self._first_key(name) not in (whole, None):
            if whole in self._entries:
                raise InputError(f"{whole} and {numbered} are both given; only one may be")
            value = self._tensor(numbered)
            sizes = list(value.shape)
            return numbered, numbering.region(numbered, value, sizes, [0] * len(sizes), sizes)
        value, total = self._tensor(whole), self._layer.exchange.num_experts
        sizes = list(value.shape[1:])
        offsets = expert, *[0] * len(sizes)
        return whole, numbering.region(whole, value, [total, *sizes], offsets, (1, *sizes))[0]


@torch.no_grad()
def rewrite(layer: "ExpertWeights", state: dict[str, Any], prefix: str) -> None:
    """Leaves `state` with numbered experts in the layer's own form."""
    checkpoint = Checkpoint(layer, state, prefix)
    if checkpoint.keys:
        conversions = checkpoint.conversions()
        for key in checkpoint.keys:
            del state[key]
        for expert, convert in conversions:
            for name, tensor in convert().items():
                if state.setdefault(key := f"{prefix}{expert}.{name}", tensor) is not tensor:
                    raise InputError(
                        f"{key} and {checkpoint.keys[0]} are both given; only one may be"
                    )
