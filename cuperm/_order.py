"""A permutation's indices, and everything that has been prepared from them."""

import base64
import hashlib
import weakref
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from cuperm._compiler import untraced
from cuperm._indices import checked_indices
from cuperm._planning import source
from cuperm._planning.formats import Deal, Exchange
from cuperm._planning.plan import Plan
from cuperm._planning.structure import Structure
from cuperm._tables import deal, exchange, recognise

if TYPE_CHECKING:
    from cuperm._gpu.calls import Call
    from cuperm._gpu.tables import DeviceTable


class Order:
    """What the layers below `Permutation` work with. The indices are already checked."""

    def __init__(self, indices: NDArray[np.int64], specialize: bool, *, one_off: bool = False):
        self.indices = np.array(indices, dtype=np.int64)
        self.indices.flags.writeable = False
        self.length = len(indices)
        self.specialize = specialize
        self.is_compiled_in = specialize and self.length <= source.NAMED_LIMIT
        self.one_off = one_off
        self.calls: dict[Any, Call] = {}
        self.tables: dict[tuple[int, Exchange | Deal | None], DeviceTable] = {}
        self._planned_types: dict[Exchange | Deal, source.OrderType] = {}
        # Two ways for a traced program to name this order; see `named`.
        self.key = ""
        self.text = ""

    @classmethod
    @untraced
    def for_one_call(cls, perm: object, *, is_capturing: bool) -> "Order":
        # Before the indices are read: if they are on the GPU, that alone would ruin the capture.
        if is_capturing:
            raise RuntimeError(
                "plain indices cannot be captured in a CUDA graph; make a cuperm.Permutation of "
                "them and call it once before the capture"
            )
        return cls(checked_indices(perm, "perm"), specialize=False, one_off=True)

    @cached_property
    def structure(self) -> Structure:
        return recognise.structure_of(self.indices)

    @property
    def known_structure(self) -> Structure | None:
        """What the planner is told. A one-off is not worth a search, nor planned tables."""
        return None if self.one_off or self.length <= source.LITERAL_LIMIT else self.structure

    @cached_property
    def _plain_type(self) -> source.OrderType:
        if self.is_compiled_in:
            return source.compiled_in(self.indices)
        return source.run_time(self.length)

    @cached_property
    def hashed(self) -> int:
        return hash(self.indices.tobytes())

    @cached_property
    def inverse(self) -> "Order":
        """It holds no way back, so that tables are freed without waiting for the collector."""
        inverted = np.empty_like(self.indices)
        inverted[self.indices] = np.arange(self.length)
        return Order(inverted, self.specialize, one_off=self.one_off)

    @cached_property
    def _of_runs(self) -> "Order":
        run = self.structure.run
        return Order(self.indices[::run] // run, self.specialize)

    def for_plan(self, plan: Plan) -> "Order":
        """The order whose indices the plan's kernel reads."""
        order = self._of_runs if plan.by_runs else self
        return order.inverse if plan.scatters else order

    def kernel_type(self, plan: Plan) -> source.OrderType:
        """How the permutation stands in the plan's name expression."""
        if plan.view:
            return source.strided(plan.view) if self.specialize else source.IDENTITY
        if not plan.tables:
            return self.for_plan(plan)._plain_type
        if self.needs_table(plan):
            return source.PLANNED
        if plan.tables not in self._planned_types:
            self._planned_types[plan.tables] = source.named(self.table(plan).view(np.uint16))
        return self._planned_types[plan.tables]

    def needs_table(self, plan: Plan) -> bool:
        return not plan.view and not self.for_plan(plan).is_compiled_in

    def table(self, plan: Plan) -> NDArray[np.unsignedinteger]:
        """What the plan's kernel reads in place of the indices."""
        indices = self.for_plan(plan).indices
        if isinstance(plan.tables, Exchange):
            return exchange.build(indices, plan.tables)
        return deal.build(indices, plan.tables) if plan.tables else source.table_of(indices)

    def spell_out(self) -> str:
        """Stored data: see "Exported programs" in docs/torch.md before changing this."""
        if not self.text:
            width = source.index_type(self.length).itemsize
            encoded = base64.b64encode(self.indices.astype(f"<u{width}").tobytes()).decode()
            self.text = f"v1:{'constant' if self.specialize else 'table'}:u{width}:{encoded}"
        return self.text


_by_key: "weakref.WeakValueDictionary[str, Order]" = weakref.WeakValueDictionary()


def shared_order(indices: NDArray[np.int64], specialize: bool) -> Order:
    """The one live Order with these indices, so that equal permutations share their tables."""
    order = Order(indices, specialize)
    order.key = f"key:{int(specialize)}{hashlib.sha256(order.indices.data).hexdigest()[:32]}"
    return _by_key.setdefault(order.key, order)


def named(name: str) -> Order:
    """The order with this `key`, which must be alive, or this `text`, which stands for itself."""
    if not name.startswith("key:"):
        return _parsed(name)
    try:
        return _by_key[name]
    except KeyError:
        raise ValueError(
            "this graph names a Permutation of another process; save models with torch.export"
        ) from None


@lru_cache(maxsize=256)
def _parsed(text: str) -> Order:
    match text.split(":"):
        case ["v1", "constant" | "table" as kind, "u2" | "u4" as dtype, encoded]:
            indices = np.frombuffer(base64.b64decode(encoded, validate=True), f"<{dtype}")
            return shared_order(checked_indices(indices, "order"), kind == "constant")
    raise ValueError(f"order is {text!r:.40}, which this version of cuperm cannot read")
