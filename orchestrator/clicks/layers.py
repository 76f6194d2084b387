"""Layers that look slots of ids up in tables with no fixed vocabulary."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Self, cast

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from pydantic import Field
from torch import Tensor, nn

from orchestrator.clicks.id_index import Ids, Rows
from orchestrator.clicks.sparse_table import (
    STATISTICS,
    Floats,
    SparseTable,
    TableRules,
    TableSpec,
    Update,
)
from orchestrator.errors import BadInput
from orchestrator.nets.growing import GrowingModule
from orchestrator.nets.network import Network
from orchestrator.nets.shapes import Dims, Shape, describe
from orchestrator.nets.spec import LAYERS, Built, Layer, Site, Size
from orchestrator.schema import Natural, NonNegative
from orchestrator.seeds import derive_seed


class SlotInputs(NamedTuple):
    """A batch shaped [slots, floats]. Ids stay on the host, as the tables do."""

    # Example by example, and slot by slot within each.
    ids: Ids
    # How many ids each example has in each slot: at least one, which may be padding.
    sizes: NDArray[np.uint16]
    floats: Tensor


@dataclass(frozen=True)
class Lookup:
    """What a batch needs from one table. A bag is one slot of one example."""

    ids: Ids
    # For each occurrence of an id: its place in `ids`, and its bag.
    places: Rows
    bags: Rows
    examples: int
    slots: int
    one_per_bag: bool

    @classmethod
    def of(cls, inputs: SlotInputs, slots: tuple[int, ...]) -> Self:
        ids, (examples, all_slots) = inputs.ids, inputs.sizes.shape
        bags = np.arange(inputs.sizes.size)
        plain = len(ids) == len(bags)
        if not plain:
            bags = bags.repeat(inputs.sizes.ravel())
        if slots != tuple(range(all_slots)) or not ids.all():
            position = np.full(all_slots, -1)
            position[list(slots)] = range(len(slots))
            example, slot = np.divmod(bags, all_slots)
            used = (position[slot] >= 0) & (ids != 0)
            ids, bags, plain = ids[used], (example * len(slots) + position[slot])[used], False
        return cls(*np.unique(ids, return_inverse=True), bags, examples, len(slots), plain)

    def update(self, gradients: Tensor, labels: Tensor) -> Update:
        """`gradients` are of the mean loss. Tables take the sum's, whatever the batch size."""
        clicked = labels.numpy(force=True).take(self.bags // self.slots)
        shows, clicks = (
            np.bincount(self.places, weights, len(self.ids)).astype(np.float32)
            for weights in (None, clicked)
        )
        return Update(gradients.numpy(force=True) * self.examples, shows, clicks)


class TableModule(GrowingModule):
    """Gives N,slots,width. Its rows are in its state dict, but are not parameters."""

    why_untraceable = "sparse tables look ids up outside PyTorch"

    def __init__(self, spec: TableSpec, slots: tuple[int, ...], mean: bool) -> None:
        super().__init__()
        self.table, self.slots, self.mean = SparseTable(spec), slots, mean
        self._fed: tuple[Lookup, Tensor] | None = None

    def feed(self, lookup: Lookup, values: Floats) -> Tensor:
        """Gives the next forward pass its rows. Their gradient lands in the tensor returned."""
        self._fed = lookup, torch.tensor(values, requires_grad=True)
        return self._fed[1]

    def forward(self, inputs: SlotInputs) -> Tensor:
        if self._fed:
            (lookup, values), self._fed = self._fed, None
        else:
            lookup = Lookup.of(inputs, self.slots)
            values = torch.from_numpy(self.table.read(self.table.find(lookup.ids)))
        pooled = values.index_select(0, torch.from_numpy(lookup.places))
        if not lookup.one_per_bag:
            bags, count = torch.from_numpy(lookup.bags), lookup.examples * lookup.slots
            pooled = pooled.new_zeros(count, pooled.shape[1]).index_add(0, bags, pooled)
            if self.mean:
                pooled = pooled / bags.bincount(minlength=count).clamp(min=1)[:, None]
        return pooled.view(lookup.examples, lookup.slots, -1).to(inputs.floats.device)

    def example_input(self, network: Network, count: int, generator: torch.Generator) -> SlotInputs:
        """Ids that the model has learnt, since every other id gives zeros."""
        (slots,), (floats,) = cast(list[Dims], network.input_shape)
        known = torch.cat([table.state_dict()["ids"] for table in tables_of(network.module)])
        known = F.pad(known, (0, 1))  # Id 0 is padding, which even an empty table takes.
        ids = known[torch.randint(len(known), (count * slots,), generator=generator)]
        sizes = np.ones((count, slots), np.uint16)
        return SlotInputs(
            ids.numpy().view(np.uint64), sizes, torch.randn(count, floats, generator=generator)
        )

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        ids, records = self.table.export(self.table.rows_by_id())
        columns, width = torch.from_numpy(records), self.table.spec.width
        destination[f"{prefix}ids"] = torch.from_numpy(ids.view(np.int64))
        destination[f"{prefix}values"] = columns[:, :width]
        for position, name in enumerate(STATISTICS, width):
            destination[prefix + name] = columns[:, position]

    def require_fit(self, state_dict: Any, prefix: str) -> None:
        values = state_dict[f"{prefix}values"]
        if values.shape != (len(state_dict[f"{prefix}ids"]), self.table.spec.width):
            raise BadInput(
                f"reload: {prefix}values is {describe(tuple(values.shape))} in the checkpoint, "
                f"but this model's rows have {self.table.spec.width} values. Keep that nop."
            )

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *unused: Any) -> None:
        names = ("ids", "values", *STATISTICS)
        ids, values, *statistics = (state_dict[prefix + name] for name in names)
        self.require_fit(state_dict, prefix)
        self.table.clear()
        records = torch.column_stack([values, *statistics])
        self.table.extend(ids.numpy().view(np.uint64), records.numpy())


def tables_of(model: nn.Module) -> list[TableModule]:
    return [module for module in model.modules() if isinstance(module, TableModule)]


def without_sigmoid(model: nn.Module) -> nn.Module:
    if type(model) is nn.Sequential and len(model):
        return nn.Sequential(*list(model)[:-1], without_sigmoid(model[-1]))
    return nn.Identity() if isinstance(model, nn.Sigmoid) else model


def lookups_for(tables: list[TableModule], inputs: SlotInputs) -> list[Lookup]:
    """Tables that take the same slots share the work."""
    shared = {slots: Lookup.of(inputs, slots) for slots in {table.slots for table in tables}}
    return [shared[table.slots] for table in tables]


class SlotEmbeddingModule(nn.Module):
    def __init__(self, rows: TableModule, floats: int) -> None:
        super().__init__()
        self.rows, self.floats = rows, floats

    def forward(self, inputs: SlotInputs) -> Tensor:
        pooled: Tensor = self.rows(inputs).flatten(1)
        return torch.cat([pooled, inputs.floats], 1) if self.floats else pooled


class SlotLinearModule(nn.Module):
    def __init__(self, rows: TableModule, floats: int) -> None:
        super().__init__()
        width = rows.table.spec.width
        self.rows, self.bias = rows, nn.Parameter(torch.zeros(width))
        self.weight = nn.Parameter(torch.zeros(floats, width)) if floats else None

    def forward(self, inputs: SlotInputs) -> Tensor:
        total: Tensor = self.rows(inputs).sum(1) + self.bias
        return total if self.weight is None else total + inputs.floats @ self.weight


class TableLayer(TableRules, Layer):
    nop: Size
    # Positions among the data's id slots, from 0. The default is all of them.
    slots: list[Natural] | None = Field(default=None, min_length=1)
    pool: Literal["sum", "mean"] = "sum"
    floats: bool = True

    def build_table(self, shape: Shape, site: Site) -> tuple[TableModule, int]:
        """The table, and how many floats the layer takes."""
        if not isinstance(shape, list) or [len(part) for part in site.tensors(shape)] != [1, 1]:
            site.fail(f"takes the slots of data=clicks as they are, but {describe(shape)} came in.")
        (available,), (floats,) = site.tensors(shape)
        slots = tuple(self.slots or range(available))
        if max(slots) >= available or len(set(slots)) < len(slots):
            site.fail(f"should be distinct and from 0 to {available - 1}: {self.slots}.", "slots")
        rules = TableRules(**{name: getattr(self, name) for name in TableRules.model_fields})
        spec = TableSpec(site.size(self.nop), derive_seed(torch.initial_seed(), site.path), rules)
        return TableModule(spec, slots, self.pool == "mean"), floats * self.floats


@LAYERS.register("slot_embedding")
class SlotEmbedding(TableLayer):
    """Each slot's pooled rows side by side, and then the floats."""

    init: NonNegative = 0.01

    def build(self, shape: Shape, site: Site) -> Built:
        rows, floats = self.build_table(shape, site)
        features = len(rows.slots) * rows.table.spec.width + floats
        return SlotEmbeddingModule(rows, floats), (features,)


@LAYERS.register("slot_linear")
class SlotLinear(TableLayer):
    """A linear function of the ids and the floats."""

    nop: Size = "auto"

    def build(self, shape: Shape, site: Site) -> Built:
        rows, floats = self.build_table(shape, site)
        return SlotLinearModule(rows, floats), (rows.table.spec.width,)
