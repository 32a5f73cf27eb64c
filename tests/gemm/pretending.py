"""Stand-ins for a GPU, for the Triton engine. They last until the end of a rank's job."""

import warnings
from unittest import mock

import numpy as np
import torch
from support import job

from ep.gemm.portable.hardware import Hardware

FN, FNUZ = torch.float8_e4m3fn, torch.float8_e4m3fnuz
# So few SMs that programs take turns.
HOPPER = Hardware(nvidia=True, sms=2, shared_bytes=227 << 10, fp8=(FN,))
MI300 = Hardware(nvidia=False, sms=2, shared_bytes=64 << 10, fp8=(FN, FNUZ))
GPUS = {
    "sm_80": HOPPER._replace(shared_bytes=163 << 10, fp8=()),
    "sm_90": HOPPER,
    "sm_100": HOPPER,
    "sm_120": HOPPER._replace(shared_bytes=99 << 10),
    "gfx90a": MI300._replace(fp8=()),
    "gfx942": MI300,
    "gfx950": MI300._replace(shared_bytes=160 << 10, fp8=(FN,)),
}


def _patch(target, value):
    job.cleanup.enter_context(mock.patch(target, value))


def _pretend(hardware):
    for module in ("engine", "passes"):
        _patch(f"ep.gemm.portable.{module}.hardware_of", lambda device: hardware)
    _patch("ep.gemm.unfused.takes_triton", lambda groups: True)


def only_compile(gpu):
    """Gives the list that each launch then adds its kernel to."""
    import triton
    from triton.backends.compiler import GPUTarget

    launch, compiled = triton.JITFunction.run, []

    def run(kernel, *args, **options):
        compiled.append(launch(kernel, *args, **{**options, "warmup": True}))

    hardware = GPUS[gpu]
    target = ("cuda", int(gpu.removeprefix("sm_")), 32) if hardware.nvidia else ("hip", gpu, 64)
    driver = mock.Mock()
    driver.get_current_device.return_value = target  # Triton keeps its kernels by device
    driver.get_current_target.return_value = GPUTarget(*target)
    job.cleanup.enter_context(mock.patch.object(triton.runtime.driver, "_active", driver))
    _patch("triton.JITFunction.run", run)
    _pretend(hardware)
    return compiled


def interpret(hardware):
    """The process must have started with TRITON_INTERPRET=1."""
    from triton.runtime import interpreter

    patch_tensor, patch_core = interpreter._patch_lang_tensor, interpreter._patch_lang_core

    def with_index(tensor, scope):
        """Triton 3.6 calls int() on arrays, which numpy 2.4 forbids."""
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())

    def with_fnuz(lang, scope):
        """Triton 3.6's interpreter lacks the type."""
        patch_core(lang, scope)
        to_ir = lang.dtype.to_ir
        scope.set_attr(lang.dtype, "to_ir", lambda t, b: t if t.is_fp8e4b8() else to_ir(t, b))

    _patch("triton.runtime.interpreter._patch_lang_tensor", with_index)
    _patch("ep.gemm.portable.dequantize.spread_byte", _spread_byte)
    _patch("triton.runtime.interpreter._patch_lang_core", with_fnuz)
    _teach_bf16(interpreter)
    _teach_fp8(interpreter)
    _patch_once_a_launch(interpreter)
    _pretend(hardware)
    job.cleanup.enter_context(warnings.catch_warnings(action="ignore", category=RuntimeWarning))


def _patch_once_a_launch(interpreter):
    """The interpreter spends a third of its time patching the language for device functions."""
    patch_lang, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_if_new(function):
        is_new = function.__module__ not in patched
        patched.add(function.__module__)
        return patch_lang(function) if is_new else None

    def launch_afresh(*arguments, **options):
        patched.clear()
        return launch(*arguments, **options)

    _patch("triton.runtime.interpreter._patch_lang", patch_if_new)
    _patch("triton.runtime.interpreter.GridExecutor.__call__", launch_afresh)


def _spread_byte(words, place, bits):
    """The interpreter runs no assembly."""
    return (words >> 8 * place & 0xFF) * 0x1001 & 0x000F000F | bits


def _teach_bf16(interpreter):
    """The interpreter computes with bf16's bits as if they were integers, and truncates to it."""
    import triton.language as tl

    builder, handle = interpreter.InterpreterBuilder, interpreter.TensorHandle
    cast, binary, dot = builder.cast_impl, builder.binary_op, builder.create_dot

    def as_f32(value):
        if value.dtype != tl.bfloat16:
            return value
        return handle((value.data.astype(np.uint32) << 16).view(np.float32), tl.float32)

    def rounded(values):
        bits = torch.tensor(values, dtype=torch.float32).bfloat16().view(torch.uint16)
        return handle(bits.numpy(), tl.bfloat16)

    def cast_impl(self, value, to):
        value = as_f32(value)
        return rounded(value.data) if to.scalar == tl.bfloat16 else cast(self, value, to)

    def binary_op(self, a, b, op):
        result = binary(self, as_f32(a), as_f32(b), op)
        return rounded(result.data) if a.dtype == tl.bfloat16 else result

    methods = {
        "cast_impl": cast_impl,
        "binary_op": binary_op,
        "create_dot": lambda self, a, b, *rest: dot(self, as_f32(a), as_f32(b), *rest),
        "get_bf16": lambda self, value: rounded([value]),
    }
    job.cleanup.enter_context(mock.patch.multiple(builder, create=True, **methods))


def _teach_fp8(interpreter):
    """The interpreter rounds ties away from zero, and mistakes the smallest values."""
    import triton.language as tl

    convert, formats = interpreter._convert_float, {tl.float8e4nv: FN, tl.float8e4b8: FNUZ}

    def by_torch(values, source, target, rounding):
        if source == tl.float32 and target in formats:
            return torch.tensor(values).to(formats[target]).view(torch.uint8).numpy()
        if source in formats and target == tl.float32:
            return torch.tensor(values).view(formats[source]).float().numpy()
        return convert(values, source, target, rounding)

    _patch("triton.runtime.interpreter._convert_float", by_torch)
