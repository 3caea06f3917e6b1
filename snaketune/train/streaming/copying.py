"""Threads that fill the device's tensors from host memory or from files, beside the arithmetic."""

import threading
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch

from snaketune.errors import UserError
from snaketune.weights.tensors.tensor_file import Extent

Source = torch.Tensor | Extent
"""Bytes in host memory or in a file."""
# A thread waits for each piece, so a parked activation never queues behind a whole layer.
PIECE_BYTES = 2**25
# A disk needs several requests in flight to reach its rate.
_THREADS = 8


class Copier:
    """Files pass through one pinned piece for each thread."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._module = device, torch.get_device_module(device)
        self._threads, self._own = ThreadPoolExecutor(_THREADS), threading.local()

    def fill(self, target: torch.Tensor, sources: list[Source]) -> list[Future[None]]:
        """With these bytes end to end, once the device has done all that it was given so far."""
        is_free = self._module.current_stream(self._device).record_event()
        pieces = [piece for source in sources for piece in _pieces(source)]
        parts = target.split([piece.nbytes for piece in pieces])
        jobs = zip(parts, pieces, strict=True)
        return [self._threads.submit(self._copy, part, piece, is_free) for part, piece in jobs]

    def _copy(self, target: torch.Tensor, source: Source, is_free: Any) -> None:
        own, is_gpu = self._own, self._device.type == "cuda"
        if not hasattr(own, "stream"):
            self._module.set_device(self._device)
            own.stream = self._module.Stream()
            own.buffer = torch.empty(PIECE_BYTES, dtype=torch.uint8, pin_memory=is_gpu)
        if isinstance(source, Extent):
            source = read_into(own.buffer[: source.nbytes], source)
        own.stream.wait_event(is_free)
        with self._module.stream(own.stream):
            target.copy_(source, non_blocking=True)
        if is_gpu:
            # Without `blocking`, each thread would spin for as long as a layer takes.
            own.stream.record_event(torch.cuda.Event(blocking=True)).synchronize()


def read_into(buffer: torch.Tensor, extent: Extent) -> torch.Tensor:
    with extent.path.open("rb") as file:
        file.seek(extent.offset)
        if file.readinto(buffer.numpy().data) != extent.nbytes:
            raise UserError(f"{extent.path} was cut short during training. Download it again.")
    return buffer


def _pieces(source: Source) -> Iterator[Source]:
    for start in range(0, source.nbytes, PIECE_BYTES):
        size = min(PIECE_BYTES, source.nbytes - start)
        if isinstance(source, Extent):
            yield Extent(source.path, source.offset + start, size)
        else:
            yield source[start : start + size]


def bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    """Its whole storage, through a tensor of which autograd knows nothing."""
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())
