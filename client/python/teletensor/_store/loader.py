"""Batches from a nest in the store, of which only the indices cross the link."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

from teletensor import remote
from teletensor._store import entries, nests


class DataLoader:
    """Draws batches from a stored nest of tensors, whose first axes are its rows.

    A batch is the same nest, with those rows of each tensor on `device`. The data stays on the
    server's disk, so it may be larger than the device's memory. The other arguments are those of
    `torch.utils.data.DataLoader`, and with the same seed the batches come in the same order.
    """

    def __init__(
        self,
        name: str,
        batch_size: int = 1,
        shuffle: bool = False,
        *,
        sampler: Iterable[int] | None = None,
        drop_last: bool = False,
        generator: torch.Generator | None = None,
        device: remote.DeviceLike = None,
    ) -> None:
        self._entry = entries.Entry(name, remote.index_of(device))
        self._columns = {id(x): self._column(x) for x in self._entry.tensor_nodes()}
        counts = {column.shape[0] if column.shape else 0 for column in self._columns.values()}
        if len(counts) != 1 or 0 in counts:
            found = ", ".join(map(str, sorted(counts))) or "none"
            raise ValueError(
                f"the tensors of {name!r} must all have the same number of rows, and at least one, "
                f"but they have {found}; save the others under another name"
            )
        self.batch_size, self.sampler, self.device = batch_size, sampler, self._entry.device
        (self.rows,) = counts
        everything: Any = range(self.rows)
        self._indices = torch.utils.data.DataLoader(
            everything, batch_size, shuffle, sampler, drop_last=drop_last, generator=generator
        )
        seed = (generator or torch.default_generator).initial_seed()
        self._seed = seed % (1 << 63) if shuffle else None
        self._position = torch.zeros((), dtype=torch.int64, device=self.device)

    def _column(self, node: dict[str, Any]) -> entries.Stored:
        tensor = entries.shaped(node, self._entry.empty(node["tensor"], "meta"))
        if not tensor.is_contiguous():
            raise ValueError(
                f"{self._entry.name!r} has a tensor that shares its memory with another and is not "
                "contiguous; save a clone() of it"
            )
        offset = int(tensor.storage_offset()) * tensor.itemsize
        begin = self._entry.tensors[node["tensor"]].begin + offset
        return entries.Stored(tensor.dtype, tuple(tensor.shape), begin)

    def __len__(self) -> int:
        return len(self._indices)

    def __iter__(self) -> Iterator[Any]:
        return map(self.take, self._indices)

    def take(self, indices: torch.Tensor | Sequence[int]) -> Any:
        """The batch of those rows. A tensor of indices may be on the CPU or on the device."""
        picks = torch.as_tensor(indices) if len(indices) else torch.empty(0, dtype=torch.int32)
        if picks.dim() != 1 or picks.dtype not in (torch.int32, torch.int64):
            raise TypeError("indices are a list or a vector of integers; use nonzero() on a mask")
        if picks.device.type != "remote" and len(picks):
            picks = picks.cpu()
            for index in map(int, picks.aminmax()):
                if not 0 <= index < self.rows:
                    raise IndexError(f"index {index} is out of range for {self.rows} rows")
            picks = picks.int() if self.rows < 1 << 31 else picks
        return self._gather(picks.contiguous(), None)

    def draw(self) -> Any:
        """The next full batch of an endless run of epochs. It can be captured in a graph.

        The device keeps the position, and with `shuffle` the server gives each epoch an order of
        its own. A batch may have the end of one epoch and the start of the next.
        """
        if self.sampler is not None:
            raise ValueError("draw() runs on the server, and can't use a sampler; use take()")
        places = torch.arange(self.batch_size, device=self.device) + self._position
        self._position += self.batch_size
        return self._gather(places if self._seed is not None else places % self.rows, self._seed)

    def state_dict(self) -> dict[str, Any]:
        """How far `draw` has come, for a checkpoint."""
        return {"position": self._position, "seed": self._seed}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """It must come before a capture, which keeps the seed."""
        self._position.copy_(state["position"])
        self._seed = state["seed"]

    def _gather(self, picks: torch.Tensor, seed: int | None) -> Any:
        def rows(node: dict[str, Any]) -> torch.Tensor:
            column = self._columns[id(node)]
            return self._entry.file.rows(column.begin, column.shape, column.dtype, picks, seed)

        return nests.decode(self._entry.nest, rows)
