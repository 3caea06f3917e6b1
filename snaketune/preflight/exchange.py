"""How ranks share findings: through torchrun's key-value store, which works when NCCL does not."""

import io
import itertools
import pickle
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

import torch.distributed as dist
from torch.distributed import distributed_c10d

from snaketune.cluster.failures import SharedError
from snaketune.preflight.findings import Finding, Gpu, Rank
from snaketune.preflight.nccl_log import Transport

Answer = TypeVar("Answer")
_numbers = itertools.count()


class _RecordUnpickler(pickle.Unpickler):
    """Anyone on the cluster's network can write to the store, so only our records are read."""

    def find_class(self, module: str, name: str) -> type:
        return {kind.__name__: kind for kind in (Finding, Gpu, Rank, Transport)}[name]


def exchange(mine: Any, decide: Callable[[list[Any]], Answer], seconds: float) -> Answer:
    """Every rank brings a value. Rank 0 decides from them, and every rank gets its answer."""
    if not dist.is_initialized():
        return decide([mine])
    store: Any = distributed_c10d._get_default_store()
    prefix = f"preflight/{next(_numbers)}/"
    store.set(f"{prefix}{dist.get_rank()}", pickle.dumps(mine))
    if dist.get_rank() == 0:
        keys = [f"{prefix}{rank}" for rank in range(dist.get_world_size())]
        try:
            store.wait(keys, timedelta(seconds=seconds))
        except dist.DistStoreError:
            late = [str(rank) for rank, key in enumerate(keys) if not store.check([key])]
            raise SharedError(
                f"Preflight failed: rank {', '.join(late)} gave no answer in {seconds:.0f} s. "
                "Its log begins with its node and ends with where it stood. A GPU or a mount may "
                "hang there."
            ) from None
        answer = decide(
            [_RecordUnpickler(io.BytesIO(value)).load() for value in store.multi_get(keys)]
        )
        store.set(f"{prefix}answer", pickle.dumps(answer))
    store.wait([f"{prefix}answer"], timedelta(seconds=2 * seconds))
    return _RecordUnpickler(io.BytesIO(store.get(f"{prefix}answer"))).load()
