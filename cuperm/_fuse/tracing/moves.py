"""Classifies the functions of torch, NumPy, CuPy, einops and cuperm by how they use arguments.

Only a function that is listed here can be part of a fused chain, so an omission only costs speed.
"""

import random
import re
import sys
from functools import partial
from inspect import getattr_static
from pkgutil import resolve_name
from types import BuiltinFunctionType, FunctionType
from typing import Any

import numpy as np

# Each key has one letter, or role, for each positional argument. A method's array counts as the
# first argument. "m" means that the argument's values are moved, and "s" that only its shape, dtype
# or device is read. "-" means that it must not depend on the input's values, which is also required
# of any argument without a letter.
_NAMES = {
    "m": """T mT __getitem__ __iter__ array array_split as_strided as_tensor asanyarray asarray
        ascontiguousarray astype atleast_1d atleast_2d atleast_3d bfloat16 block broadcast_to cat
        channel_shuffle chunk clone column_stack concat concatenate constant_pad_nd contiguous copy
        cpu cuda data delete detach diag diag_embed diagflat diagonal double dsplit dstack expand
        expand_dims fftshift fill_ flatten flip fliplr flipud float gather half hsplit hstack
        ifftshift index_fill index_fill_ index_select interpolate masked_fill masked_fill_
        masked_select matrix_transpose moveaxis movedim narrow narrow_copy pack pad permute
        pixel_shuffle pixel_unshuffle ravel rearrange repeat repeat_interleave reshape roll rollaxis
        rot90 sliding_window_view split split_with_sizes squeeze squeeze_ stack swapaxes swapdims t
        take take_along_axis take_along_dim tensor_split tile transpose transpose_ tril tril_ triu
        triu_ unbind unflatten unfold unpack unsqueeze unsqueeze_ unstack view vsplit vstack zero_
        Tensor.select Tensor.type torch.select numpy.resize""",
    "ms": "expand_as reshape_as to type_as view_as",
    "mm": "append copy_ copyto select_scatter slice_scatter",
    "m-m": "__setitem__ Tensor.where numpy.insert",
    "m--m": "index_copy index_copy_ scatter scatter_",
    "-mm": "where",
    "-m": "Permutation.__call__ IndexMap.__call__ IndexMap.adjoint",
    "s": """__len__ device dim dtype element_size empty_like full_like get_array_module is_complex
        is_contiguous is_cpu is_cuda is_floating_point is_tensor iscomplexobj isscalar itemsize
        layout nbytes ndim ndimension nelement new_empty new_full new_ones new_tensor new_zeros
        numel ones_like parse_shape shape size stride strides zeros_like""",
    # These may be called without an array. They read only their arguments or a random generator.
    "": """IndexMap LongTensor Permutation Size _assert arange argsort cumsum diag_indices empty eye
        full indices inverse is_compiling is_scripting is_tracing issubdtype ix_ linspace mask max
        meshgrid min ones prod rand randint randn randperm ravel_multi_index round sum tensor tri
        tril_indices triu_indices unravel_index zeros""",
}
_ROLES = {name: roles for roles, names in _NAMES.items() for name in names.split()}
ATTRIBUTES = {*_ROLES, "real", "imag", "H", "mH"}  # The array attributes that may be read
# An array that is passed by one of these keywords has the function's last role.
ARRAY_KEYWORDS = ("a", "array", "arrays", "input", "source", "src", "tensor", "tensors", "x")

# These three functions compute if they get a string that is not in MODES, as in pad(mode="mean").
WITH_MODES = re.compile("pad|interpolate|scatter")
MODES = """circular constant edge even nearest nearest-exact reflect replicate symmetric
    wrap""".split()  # noqa: SIM905
LOOKUPS = re.compile("__getitem__|gather|index_select|take")

# An unlisted function that is passed an array is assumed to compute, and may be run on examples,
# unless its name matches this pattern. Those functions have outside effects, or may fail a
# device-side assertion.
UNSAFE = re.compile(
    "backward|bincount|dump|embedding|file|grad|hook|index_|loss|one_hot|print|ptr|put|record|save"
    "|scatter|set_|share|^is_"
)

LIBRARIES = ("torch", "numpy", "cupy", "einops")
_NAMESPACES = (
    *(*LIBRARIES, "cuperm", "torch:Tensor", "torch.nn.functional"),
    *("torch.fft", "torch.jit", "torch.compiler"),
    *(f"{xp}.{part}" for xp in ("numpy", "cupy") for part in ("fft", "lib.stride_tricks")),
)

_PLAIN = (bool, int, float, complex, str, bytes, range, *map(type, (None, ..., NotImplemented)))
_TORCH_VALUE_TYPES = ("Size", "device", "dtype", "layout", "memory_format")
_BUILTINS = """abs all any bool bytes complex dict divmod enumerate filter float frozenset int iter
    len list map max min next object pow range reversed round set slice sorted str sum tuple
    zip""".split()  # noqa: SIM905


def roles_of(name: str, function: Any) -> str | None:
    """Returns the roles of a function's arguments, or None if the function is not listed."""
    default = "" if isinstance(function, np.ufunc) else None
    return _ROLES.get(name, _ROLES.get(name.rpartition(".")[2], default))


def is_harmless(value: Any) -> bool:
    """Tests for an immutable value, or a function that only calls its arguments' own methods."""
    kind = type(value)
    if kind in _PLAIN or value is np.s_ or isinstance(value, np.dtype | np.number | np.bool_):
        return True
    if not isinstance(value, type | BuiltinFunctionType):
        return kind.__module__ == "torch" and kind.__name__ in _TORCH_VALUE_TYPES
    match value.__module__:
        case "builtins":
            return value.__name__ in _BUILTINS
        case "numpy":
            return isinstance(value, type) and issubclass(value, np.generic)
        case home:
            return home in ("math", "_operator", "itertools", "_functools") or value is partial


def home_of(function: Any) -> str:
    """Returns the package that defines a Python function.

    `__module__` is not reliable for this, because decorators copy it.
    """
    return str(function.__globals__.get("__name__")).partition(".")[0]


def name_of(function: Any) -> str | None:
    """Returns a name such as "torch.flip" or "Tensor.flip", or None if no known library owns it."""
    if type(function) is FunctionType and home_of(function) not in (*LIBRARIES, "cuperm"):
        return None
    name = re.sub("^(fft|cupy)_", "", getattr(function, "__name__", ""))
    for each in _NAMESPACES:
        is_imported = each.partition(":")[0] in sys.modules
        if is_imported and getattr_static(resolve_name(each), name, None) is function:
            return f"{each.rpartition(':')[2]}.{name}"
    return None


def generator_of(function: Any, args: Any, kwargs: Any) -> str | None:
    """Says whose global random generator this call would advance, if any.

    The call is tried on a separate generator. Draws from torch's generator are detected when they
    happen, by `RefusingDraws`.
    """
    owner, home = getattr(function, "__self__", None), getattr(function, "__module__", None) or ""
    for whose, draw in (("Python's", random.random), ("NumPy's", np.random.random)):
        if owner is draw.__self__:  # type: ignore[attr-defined]
            used, unused = type(owner)(0), type(owner)(0)
            getattr(used, function.__name__)(*args, **kwargs)
            return whose if used.random() != unused.random() else None
    return "CuPy's" if re.match(r"cupy.random._(sample|distributions|permutations)", home) else None
