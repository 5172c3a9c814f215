"""The derivatives of scatters, and of the operations in their backward passes.

A weighted sum, the weighted take and the dot products are the three partial derivatives of

    sum over e of weights[e] * dot(values[source[e]], gradient[indices[e]]),

so the derivatives of each are the other two, to any order. The other reductions are sums of the
terms that they choose.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from cuperm._backends.torch import internals
from cuperm._backends.torch.edges import Edges
from cuperm._ops.copy import Transpose
from cuperm._ops.op import Caller, Reading
from cuperm._ops.scatter import Scatter
from cuperm._ops.scatter_gradients import Dots
from cuperm._ops.scatter_reference import have_same_bits

Tensors = dict[str, Tensor]  # by the names of an operation's inputs. `into` is "base".


class Scattering(internals.SingleLevelFunction):
    """The autograd function of the operations that `Reorder` cannot serve.

    `run` computes the result, or updates `into` if that is a tensor. `derive` applies an operation
    so that it has derivatives in turn. `into` is the first tensor, as autograd needs for a view.
    """

    @staticmethod
    def forward(
        ctx: Any, op: Any, run: Any, derive: Caller, into: Any, x: Tensor, *operands: Any
    ) -> Any:
        inputs, names = op.named(x, operands), ("into", "x", *op.names)
        if into is not None:
            inputs["base"], names = into, ("base", *names[1:])
        wanted = [n for n, needs in zip(names, ctx.needs_input_grad[3:], strict=True) if needs]
        rule = _rule_for(op)(op, derive, tuple(wanted))
        saved = rule.before(inputs) if wanted else {}
        if into is None:
            y = inputs["y"] = run(op, x, operands)
        else:
            ctx.mark_dirty(y := run(op, x, operands, into))
        rule.measure(inputs)
        saved |= rule.saved(inputs) if wanted else {}
        ctx.save_for_backward(*saved.values())
        ctx.save_for_forward(*inputs.values())
        ctx.set_materialize_grads(False)  # a zero tangent times an infinity would be a NaN
        ctx.call = rule, names, tuple(saved), tuple(inputs)
        return y

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        rule, names, saved, _ = ctx.call
        found = {}
        if gradient is not None:
            found = rule.backward(dict(zip(saved, ctx.saved_tensors, strict=True)), gradient)
        gradients = [found[n] if n in found and n in rule.wanted else None for n in names]
        return None, None, None, *gradients

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        rule, names, _, inputs = ctx.call
        given = {n: each for n, each in zip(names, tangents[3:], strict=True) if each is not None}
        # Otherwise a jvp around this one would see a constant.
        with internals.forward_mode_enabled():
            primals = dict(zip(inputs, ctx.saved_tensors, strict=True))
            return rule.jvp(primals | {n: internals.primal(primals[n]) for n in given}, given)


scattering: Callable[..., Tensor] = Scattering.apply


class _Rule:
    """The derivatives of one call. `wanted` names the inputs that need a gradient."""

    def __init__(self, op: Any, call: Caller, wanted: tuple[str, ...]) -> None:
        self.op, self.call, self.wanted, self.axis = op, call, wanted, op.axis or 0
        self.readings = tuple([each.unchecked() for each in op.readings])

    def before(self, inputs: Tensors) -> Tensors:
        """What to save before `into` changes."""
        return {}

    def measure(self, inputs: Tensors) -> None:
        op, self.weight_dtype = self.op, inputs.get("weights", inputs["x"]).dtype
        size = op.size if isinstance(op, Scatter) else inputs["x"].shape[self.axis]
        has_origin = op.has_source and op.terms_name
        self.lengths = (size, inputs[op.terms_name].shape[self.axis]) if has_origin else (size,)

    def saved(self, inputs: Tensors) -> Tensors:
        """Of two factors, each is needed only for the other's gradient."""
        factors = [name for name in ("x", "weights", "values") if name in inputs]
        needed = [n for n in factors if any(m != n and m in self.wanted for m in factors)]
        return _picked(inputs, "indices", "source", "x_gate", "y_gate", *needed)

    def edges(self, saved: Tensors) -> Edges:
        arrays = tuple(_picked(saved, "indices", "source").values())
        return Edges(self.call, self.axis, self.op.along, arrays, self.readings, self.lengths)


class _Sum(_Rule):
    def saved(self, inputs: Tensors) -> Tensors:
        return {} if self.wanted == ("base",) else super().saved(inputs)

    def backward(self, saved: Tensors, gradient: Tensor) -> Tensors:
        edges, found = self.edges(saved), {"base": gradient}
        if self.op.reduce == "mean":
            gradient = _divided(gradient, edges.counts(gradient)).to(gradient.dtype)
        wants_x, wants_weights = "x" in self.wanted, "weights" in self.wanted
        if wants_x and wants_weights and not edges.has_source and internals.is_final(gradient):
            both = edges.adjoint_and_dots(gradient, saved["weights"], saved["x"])
            return found | {"x": both[0], "weights": both[1]}
        if wants_x:
            found["x"] = edges.adjoint(gradient, **_picked(saved, "weights", "x_gate", "y_gate"))
        if wants_weights:
            found["weights"] = edges.dots(gradient, saved["x"], self.weight_dtype)
        return found

    def jvp(self, inputs: Tensors, tangents: Tensors) -> Any:
        edges, reduce = self.edges(inputs), self.op.reduce
        parts = [tangents["base"].clone()] if "base" in tangents else []
        if "x" in tangents:
            extras = _picked(inputs, "weights", "x_gate", "y_gate")
            parts.append(edges.scatter(tangents["x"], reduce, **extras))
        if "weights" in tangents:
            parts.append(edges.scatter(inputs["x"], reduce, weights=tangents["weights"]))
        return sum(parts[1:], parts[0])


class _WeightedTake(_Rule):
    def backward(self, saved: Tensors, gradient: Tensor) -> Tensors:
        edges, found = self.edges(saved), {}
        if "x" in self.wanted:
            found["x"] = edges.scatter(gradient, weights=saved["weights"])
        if "weights" in self.wanted:
            found["weights"] = edges.dots(saved["x"], gradient, self.weight_dtype)
        return found

    def jvp(self, inputs: Tensors, tangents: Tensors) -> Any:
        edges, factors = self.edges(inputs), [inputs | {n: t} for n, t in tangents.items()]
        parts = [edges.adjoint(each["x"], weights=each["weights"]) for each in factors]
        return sum(parts[1:], parts[0])


class _Dots(_Rule):
    def backward(self, saved: Tensors, gradient: Tensor) -> Tensors:
        edges, found = self.edges(saved), {}
        if "x" in self.wanted:
            found["x"] = edges.scatter(saved["values"], weights=gradient)
        if "values" in self.wanted:
            found["values"] = edges.adjoint(saved["x"], weights=gradient)
        return found

    def jvp(self, inputs: Tensors, tangents: Tensors) -> Any:
        edges, factors = self.edges(inputs), [inputs | {n: t} for n, t in tangents.items()]
        parts = [edges.dots(each["x"], each["values"], self.op.dtype) for each in factors]
        return sum(parts[1:], parts[0])


class _Last(_Rule):
    """The backward pass is that of a sum by the winners alone."""

    def saved(self, inputs: Tensors) -> Tensors:
        return {"indices": self.edges(inputs).winners(), **_picked(inputs, "source")}

    def backward(self, saved: Tensors, gradient: Tensor) -> Tensors:
        edges, found = self.edges(saved), {}
        edges.readings = (Reading(), *self.readings[1:])
        if "x" in self.wanted:
            found["x"] = edges.adjoint(gradient)
        if "base" in self.wanted:
            is_kept = edges.without_source().counts(gradient) == 0
            found["base"] = torch.where(is_kept, gradient, 0)
        return found

    def jvp(self, inputs: Tensors, tangents: Tensors) -> Any:
        x = tangents["x"] if "x" in tangents else torch.zeros_like(inputs["x"])
        return self.edges(inputs).scatter(x, "last", **_picked(tangents, "base"))


class _Extreme(_Rule):
    """A maximum or minimum changes as the mean of the terms that tie with it does."""

    def before(self, inputs: Tensors) -> Tensors:
        """Saves the base, or its slices at the indices if those are fewer."""
        if (base := inputs.get("base")) is None:
            return {}
        op, self.lengths = self.op, (self.op.size,)
        if op.updates:
            found = op.measured(inputs["x"], [inputs[name] for name in op.names])
            if torch.Size(found.terms).numel() < base.numel():
                return {"touched": self.edges(inputs).take(base)}
        return {"base": self.call(Transpose(range(base.ndim)), base, ())}

    def saved(self, inputs: Tensors) -> Tensors:
        """`into` may change again before the backward pass, so that pass finds the result anew."""
        return _picked(inputs, "indices", "source", "x", *[] if "base" in inputs else ["y"])

    def backward(self, saved: Tensors, gradient: Tensor) -> Tensors:
        edges, (gates, wins, counts) = self.edges(saved), self._ties(saved)
        shares, found = _divided(gradient, counts), {}
        if "base" in self.wanted:
            found["base"] = torch.where(wins["base"], shares, 0).to(gradient.dtype)
        if "x" in self.wanted and gates:
            found["x"] = edges.adjoint(shares, **gates).to(gradient.dtype)
        elif "x" in self.wanted:
            found["x"] = torch.where(wins["x"], edges.take(shares.to(gradient.dtype)), 0)
        return found

    def jvp(self, inputs: Tensors, tangents: Tensors) -> Any:
        gates, wins, counts = self._ties(inputs)
        parts = {n: torch.where(wins[n], t, 0) if n in wins else t for n, t in tangents.items()}
        if "x" in parts:
            parts["x"] = self.edges(inputs).scatter(_widened(parts["x"]), **gates)
        first, *others = parts.values()
        return _divided(sum(others, first), counts).to(inputs["x"].dtype)

    def _ties(self, saved: Tensors) -> tuple[Tensors, Tensors, Tensor]:
        """The gates if there is a source, where the other inputs tie, and how many terms do."""
        edges, x, base = self.edges(saved), saved["x"].detach(), saved.get("base")
        if "touched" in saved:  # elsewhere, any base ties with itself
            base = edges.without_source().scatter(saved["touched"], "last")
        if base is None or "y" in saved:
            y = saved["y"].detach()
        else:
            y = edges.scatter(x, self.op.reduce, base=base)
        gates, wins = {}, {}
        if edges.has_source:
            gates = {"x_gate": _widened(x), "y_gate": _widened(y)}
            one = torch.ones((), dtype=gates["x_gate"].dtype, device=x.device)
            counts = edges.scatter(one.expand(x.shape), **gates)
        else:
            wins["x"] = _wins(x, edges.take(y))
            counts = edges.scatter(wins["x"].int())
        if base is not None:
            wins["base"] = _wins(base, y)
            counts = counts + wins["base"]
        return gates, wins, counts


_REDUCTIONS = {"sum": _Sum, "mean": _Sum, "max": _Extreme, "min": _Extreme, "last": _Last}


def _rule_for(op: Any) -> type[_Rule]:
    if isinstance(op, Scatter):
        return _REDUCTIONS[op.reduce]
    # `Winners` has only integers, so it never needs a derivative.
    return _Dots if isinstance(op, Dots) else _WeightedTake if op.terms_name else _Rule


def _picked(tensors: Tensors, *names: str) -> Tensors:
    return {name: tensors[name] for name in names if name in tensors}


def _wins(terms: Tensor, extremes: Tensor) -> Any:
    """A NaN always wins, so the extremes need no pass that looks for theirs."""
    if torch.compiler.is_dynamo_compiling() or internals.is_plain(terms):
        return have_same_bits(torch, terms, extremes) | terms.isnan()
    # This takes more passes, but in torch 2.11 vmap cannot view a tensor as another dtype.
    return (terms == extremes) & (terms.signbit() == extremes.signbit()) | terms.isnan()


def _widened(x: Tensor) -> Tensor:
    return x.float() if x.itemsize < 4 else x


def _divided(x: Tensor, counts: Tensor) -> Tensor:
    """In float32 or wider, since 16-bit floats cannot hold a count."""
    return _widened(x) / counts.clamp(min=1)
