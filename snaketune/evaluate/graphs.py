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
            self._enabled = _never_waits(lambda: step(*shape)) and self._capture(step, shape)
        if not self._enabled:
            return step(*shape)
        graph, result = self._captured[shape]
        graph.replay()
        return result

    def clear(self) -> None:
        """Forget the graphs, because the tensors that they use are about to move."""
        self._captured.clear()

    def _capture(self, step: Callable[..., torch.Tensor], shape: tuple[int, ...]) -> bool:
        # The graphs never run at once, so they can share their working memory.
        pool = next((graph.pool() for graph, _ in self._captured.values()), None)
        graph = torch.cuda.CUDAGraph()
        try:
            # A capture that fails does not put the stream back itself.
            with torch.cuda.stream(torch.cuda.current_stream()), torch.cuda.graph(graph, pool=pool):
                result = step(*shape)
        except RuntimeError as error:
            log.warning("Going on without CUDA graphs: %s", str(error).partition("\n")[0])
            return False
        self._captured[shape] = graph, result
        return True


def _never_waits(step: Callable[[], torch.Tensor]) -> bool:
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
