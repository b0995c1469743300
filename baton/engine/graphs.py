"""CUDA graphs for steps in which every span is one token: one graph for each batch size bucket."""

from bisect import bisect_left
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor


def buckets(max_size: int) -> list[int]:
    sizes = [1, 2, 4, *range(8, 128, 8), *range(128, 512, 16), *range(512, max_size, 64)]
    return [size for size in sizes if size < max_size] + [max_size]


class _Graph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: Tensor
    output: Tensor


class DecodeGraphs:
    def __init__(
        self,
        max_size: int,
        blank_inputs: Callable[[int], Tensor],
        compute: Callable[[Tensor, int], Tensor],
    ) -> None:
        """Captures `compute(inputs, size)`, on inputs that are all padding."""
        self._sizes = buckets(max_size)
        self._graphs: dict[int, _Graph] = {}
        memory, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for size in reversed(self._sizes):  # so that the smaller reuse the largest's memory
                inputs, graph = blank_inputs(size), torch.cuda.CUDAGraph()
                compute(inputs, size)  # nothing can be compiled or loaded during a capture
                stream.synchronize()
                graph.capture_begin(memory)
                output = compute(inputs, size)
                graph.capture_end()
                self._graphs[size] = _Graph(graph, inputs, output)

    def bucket(self, size: int) -> int:
        return self._sizes[bisect_left(self._sizes, size)]

    def replay(self, bucket: int, host_inputs: Tensor) -> Tensor:
        graph, inputs, output = self._graphs[bucket]
        inputs.copy_(host_inputs, non_blocking=True)
        graph.replay()
        return output
