"""Which operators only move data, and what cuperm could do for one call of them."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from cuperm._accelerate import costs, overrides, rule
from cuperm._accelerate.work import copying
from cuperm._backends.torch import checks, tensors

# Names are without overloads, and without underscores at their ends.
PADS = {"constant_pad_nd"} | {
    f"{how}_pad{n}d" for how in ("reflection", "replication") for n in "123"
}
# These are made of operators that `accelerate` replaces.
WRAPPERS = {
    *("index_put", "unsafe_index", "unsafe_index_put", "embedding"),
    *("pixel_shuffle", "pixel_unshuffle", "channel_shuffle"),
}
MOVES = {
    *(name.partition(".")[0].strip("_") for name in overrides.OVERRIDES),
    *PADS,
    *WRAPPERS,
    *("copy", "to_copy", "cat", "stack", "repeat", "take", "put", "masked_select", "im2col"),
    *("slice_backward", "select_backward", "slice_scatter", "select_scatter", "unfold_backward"),
}
# These may hide a move. Autograd takes them apart, so they arrive whole only in inference mode.
COMPOSITES = {
    *("contiguous", "reshape", "reshape_as", "flatten", "to", "pad", "tile", "take_along_dim"),
    *("repeat_interleave", "fft_fftshift", "fft_ifftshift", "matmul", "einsum", "linear"),
    *("conv1d", "conv2d", "conv3d", "layer_norm", "group_norm"),
}
# These copy an input whose layout they cannot use.
CHOOSY = {
    *("convolution", "convolution_backward", "softmax", "log_softmax"),
    *(f"native_{kind}_norm{end}" for kind in ("layer", "group") for end in ("", "_backward")),
}


class Estimate(NamedTuple):
    """Times are in microseconds on the GPU."""

    copy_time: float = 0.0  # of a plain copy of the bytes that the call must move
    our_time: float | None = None  # if `accelerate` takes the call
    advice: str | None = None  # otherwise, a call that should be faster


def _are_dense(arguments: tuple[Any, ...]) -> bool:
    inputs = overrides.tensors_in(arguments)
    return bool(inputs) and all(checks.is_dense(x) and not x.is_meta for x in inputs)


def may_hide_move(name: str, arguments: tuple[Any, ...]) -> bool:
    if not ((name in COMPOSITES or name in CHOOSY) and _are_dense(arguments)):
        return False
    return name in COMPOSITES or not all(x.is_contiguous() for x in overrides.tensors_in(arguments))


def is_move(name: str, arguments: tuple[Any, ...], options: dict[str, Any]) -> bool:
    """A cast computes, and a transfer between devices is bound by their link."""
    if not (name in MOVES and _are_dense(arguments)):
        return False
    x = arguments[0]
    if name == "copy":
        source = arguments[1]
        return isinstance(source, Tensor) and (source.dtype, source.device) == (x.dtype, x.device)
    if name == "to_copy":
        return options.get("dtype") in (None, x.dtype) and options.get("device") in (None, x.device)
    return True


def estimate(
    operator: Any, name: str, arguments: tuple[Any, ...], options: dict[str, Any], y: Tensor
) -> Estimate:
    """For a call on a GPU, whose result was y."""
    gpu, overridden = tensors.library.device(y.get_device()).gpu, operator.name()[len("aten::") :]
    if overridden in overrides.OVERRIDES:
        replacement, pays = overrides.decide(overridden, arguments, options)
        if replacement:
            work = replacement.work
            copy_time = costs.copy_time(work.moved_bytes, gpu)
            if pays:
                return Estimate(copy_time, costs.our_time(work, gpu))
            advice = "cuperm.Indices" if rule.would_pay_if_sorted(work, gpu) else None
            return Estimate(copy_time, None, advice)
    nbytes, advice = y.nbytes, "cuperm.fuse" if name in PADS else None
    if name in ("copy", "to_copy"):
        x = arguments[1].expand(y.shape) if name == "copy" else arguments[0]
        copy = copying("clone", y.itemsize, y.shape, x.stride(), y.stride())
        is_faster = y.numel() and rule.pays(copy, gpu, torch.are_deterministic_algorithms_enabled())
        advice = "cuperm.copy" if is_faster else None
    elif y is arguments[0]:  # it writes only as much as it is given
        nbytes = max((each.nbytes for each in overrides.tensors_in(arguments[1:])), default=0)
    return Estimate(costs.copy_time(2 * nbytes, gpu), None, advice)
