"""CUDA graphs of a decoding step, which otherwise waits for Python to launch its kernels."""

import logging
import warnings
from collections.abc import Callable

import torch

log = logging.getLogger(__name__)


class Graphs:
    def __init__(self, enabled: bool) -> None:
        self._enabled = enabled
        self._captured: dict[tuple[int, ...], tuple[torch.cuda.CUDAGraph, torch.Tensor]] = {}

    def run(self, step: Callable[..., torch.Tensor], *shape: int) -> torch.Tensor:
        """`step(*shape)`, whose result lasts until the next call. Running it twice must be safe."""
        if self._enabled and shape not in self._captured:
            self._enabled = _can_capture(lambda: step(*shape))
        if not self._enabled:
            return step(*shape)
        if shape not in self._captured:
            # The graphs never run at once, so they can share their working memory.
            pool = next((graph.pool() for graph, _ in self._captured.values()), None)
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, pool=pool):
                self._captured[shape] = graph, step(*shape)
        graph, result = self._captured[shape]
        graph.replay()
        return result

    def clear(self) -> None:
        """Forget the graphs, because the tensors that they use are about to move."""
        self._captured.clear()


def _can_capture(step: Callable[[], torch.Tensor]) -> bool:
    """Run the step once, as a capture needs, and see whether it ever waits for the GPU."""
    with warnings.catch_warnings(action="ignore"):
        torch.cuda.set_sync_debug_mode("error")
    try:
        step()
    except RuntimeError as error:
        if "synchroniz" not in str(error):
            raise
        log.info("This model's step waits for the GPU, so it runs without CUDA graphs")
        return False
    finally:
        torch.cuda.set_sync_debug_mode("default")
    return True
