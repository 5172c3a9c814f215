"""Adds the pass to each compilation that starts while a switch is open.

Inductor's config is left alone. A program may set its own pass there at any time, from torch 2.13
on each thread has its own config, and importing it early would freeze its environment variables.
"""

import warnings
from copy import copy
from functools import cache, wraps
from typing import Any

import torch

from cuperm._accelerate import overrides

BACKEND, OPTION = "_TorchCompileInductorWrapper", "joint_custom_post_pass"


@cache
def install() -> None:
    if not (backend := getattr(torch, BACKEND, None)):
        _say_missing(f"torch.{BACKEND}")
        return
    torchs = backend.__call__

    @wraps(torchs)
    def compile_graph(self: Any, *arguments: Any, **options: Any) -> Any:
        # AOTInductor's subclass makes programs that run without Python.
        is_ours = overrides.state.is_on and type(self) is backend
        return torchs(_with_pass(self) if is_ours else self, *arguments, **options)

    backend.__call__ = compile_graph


def _with_pass(backend: Any) -> Any:
    try:
        from torch._inductor import config

        from cuperm._accelerate.inductor.graph_pass import GraphPass

        options, theirs = backend.config, getattr(config, OPTION)
    except (ImportError, AttributeError) as error:
        _say_missing(error.name)
        return backend
    backend = copy(backend)
    ours = GraphPass(options.get(OPTION, theirs), overrides.state.is_forced)
    backend.config = options | {OPTION: ours}
    return backend


@cache
def _say_missing(name: str | None) -> None:
    warnings.warn(
        f"cuperm.accelerate leaves compiled code as it is, because torch {torch.__version__} lacks "
        f"a hook that it needs ({name})",
        stacklevel=1,
    )
