"""The operators of scatters and of their derivatives. Exported programs store their schemas."""

from typing import Any

import torch
from torch import Tensor
from torch.func import debug_unwrap

from cuperm._backends.torch import checks, internals, linear, onnx, tensors
from cuperm._backends.torch.linear import LIBRARY, call_operator, define_operator
from cuperm._ops.copy import Transpose
from cuperm._ops.op import Check, Operands
from cuperm._ops.scatter import GatedSum, Scatter, ScatterInto
from cuperm._ops.scatter_gradients import Dots, WeightedTake, WeightedTakeAndDots, Winners

_READING = "int? axis, bool along, SymInt? pad_index, SymInt? source_pad_index"
_REDUCING = f"{_READING}, str reduce, SymInt size"
_TERMS = "Tensor values, Tensor indices, Tensor? source, Tensor? weights"
_WEIGHTED = "Tensor x, Tensor indices, Tensor weights"

_UPDATES: dict[Check, Any] = {}


def call_update(op: ScatterInto, x: Tensor, operands: Operands, into: Tensor) -> Tensor:
    _UPDATES[op.check](into, x, *op.arguments(operands, ""))
    return into


def update_by_copy(op: ScatterInto, x: Tensor, operands: Operands, into: Tensor) -> Tensor:
    """For transforms and derivatives, which know `copy_` and the functional form."""
    x, *others = apart_from(into, x, *operands)
    return into.copy_(call_operator(op.functional(), x, (*others, into)))


def apart_from(into: Tensor, *inputs: Tensor) -> list[Tensor]:
    """Copies the inputs that an update may overwrite, since autograd may save them."""

    def may_overlap(x: Tensor) -> bool:
        if internals.has_storage(x) and internals.has_storage(into):
            return bool(internals.share_storage(x, into))
        pair = debug_unwrap(x), debug_unwrap(into)  # torch.func's wrappers hide the memory
        return not all(map(internals.has_storage, pair)) or internals.share_storage(*pair)

    # Inductor would remove a `clone`, and save the overwritten array in its place.
    return [call_operator(Transpose(range(x.ndim)), x, ()) if may_overlap(x) else x for x in inputs]


def _define_update(schema: str, check: Check) -> None:
    """It mutates, so that a compiler can write into a large array without copying it."""
    name, operator = linear.declared(f"{schema} -> ()", check)
    _UPDATES[check] = operator

    def kernel(into: Tensor, x: Tensor, *rest: Any) -> None:
        op, operands = ScatterInto.from_arguments(rest, check)
        tensors.run(tensors.with_owners(op, x, operands), x, operands, into)
        internals.increment_version((into,))

    def fake(into: Tensor, x: Tensor, *rest: Any) -> None:
        op, operands = ScatterInto.from_arguments(rest, check)
        checks.checked_result(op, x, operands, into)
        internals.may_update_in_place(operator)  # inference mode skips `differentiated`

    def by_copy(into: Tensor, x: Tensor, *rest: Any) -> None:
        op, operands = ScatterInto.from_arguments(rest, check)
        update_by_copy(op, x, operands, into)

    def differentiated(*arguments: Any) -> None:
        floats = (a for a in arguments if isinstance(a, Tensor) and not _holds_integers(a))
        is_direct = internals.HAS_NATIVE_AUTOGRAD and not internals.are_transforms_active()
        is_direct = is_direct and internals.may_update_in_place(operator)
        if not is_direct or onnx.is_exporting() or any(map(internals.shows_derivative, floats)):
            by_copy(*arguments)
            return
        with internals.below_autograd(internals.grad_modes()):
            operator(*arguments)

    LIBRARY.impl(name, kernel, "CompositeExplicitAutograd")
    LIBRARY.impl(name, differentiated, "Autograd")
    LIBRARY.impl(name, by_copy, "FuncTorchBatched")
    torch.library.register_fake(f"cuperm::{name}", fake, lib=LIBRARY)


def _holds_integers(x: Tensor) -> bool:
    return not (x.is_floating_point() or x.is_complex())


def _define_both_gradients(schema: str) -> None:
    """Only a backward pass that nothing differentiates or transforms calls it."""
    name, operator = linear.declared(f"{schema} -> (Tensor, Tensor)", False)
    linear.OPERATORS[WeightedTakeAndDots] = {False: operator}

    def kernel(x: Tensor, *rest: Any) -> Any:
        op, operands = WeightedTakeAndDots.from_arguments(rest, False)
        return tensors.run(tensors.with_owners(op, x, operands), x, operands)

    def fake(x: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
        op, operands = WeightedTakeAndDots.from_arguments(rest, False)
        y, weights = x.new_empty(checks.checked_result(op, x, operands, None)), operands[1]
        return y, weights.new_empty(weights.shape)

    LIBRARY.impl(name, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"cuperm::{name}", fake, lib=LIBRARY)


def _define_scatters(suffix: str, check: Check) -> None:
    rest = _REDUCING + (", bool checks_indices, bool checks_source" if check else "")
    define_operator(Scatter, f"scatter{suffix}({_TERMS}, Tensor? base, {rest})", check)
    _define_update(f"scatter_into{suffix}(Tensor(a!) into, {_TERMS}, {rest})", check)


_define_scatters("", False)
_define_scatters("_checked", True)
_define_scatters("_asserted", "assert")
define_operator(
    GatedSum,
    "scatter_gated(Tensor values, Tensor indices, Tensor source, Tensor x_gate, Tensor y_gate, "
    f"{_REDUCING})",
)
define_operator(WeightedTake, f"take_weighted({_WEIGHTED}, {_READING})")
_define_both_gradients(f"take_weighted_and_dots({_WEIGHTED}, Tensor values, {_READING})")
define_operator(
    Dots,
    "take_dots(Tensor x, Tensor indices, Tensor? source, Tensor values, "
    f"{_READING}, ScalarType dtype)",
)
define_operator(
    Winners,
    f"scatter_winners(Tensor indices, Tensor? source, {_READING}, SymInt size, "
    "SymInt source_size, ScalarType dtype)",
)
