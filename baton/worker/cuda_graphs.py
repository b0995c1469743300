"""CUDA graphs for the steps that would take longer to launch than to compute.

A decode graph takes spans of one token. A mixed graph takes any few tokens, and is cut after each
layer's KV is written, so that the cache messager hears of every layer as it does without graphs.
"""

from bisect import bisect_left
from collections.abc import Callable

import torch
from torch import Tensor

from baton.engine.step import SHORT_SPAN, StepShape

Written = Callable[[int], None]
Compute = Callable[[Tensor, StepShape, Written], Tensor]

# Close together where a step meets a usual `--slo`. cuBLAS is uneven there: with the Llama-3.1-8B
# shape on an H100, 288, 336, 352, 400, 416 and 448 tokens each take longer than a larger size.
PIECEWISE_GRAPH_SIZES = (
    16,
    *range(32, 256 + 1, 32),
    272,
    304,
    320,
    368,
    384,
    432,
    512,
    640,
    768,
    896,
    1024,
)


def decode_shapes(max_spans: int) -> list[StepShape]:
    sizes = [1, 2, 4, *range(8, 128, 8), *range(128, 512, 16), *range(512, max_spans, 64)]
    return [StepShape(size, size, size, 1, ()) for size in _up_to(max_spans, sizes)]


def mixed_shapes(max_spans: int, max_tokens: int) -> list[StepShape]:
    sizes = _up_to(min(max_tokens, PIECEWISE_GRAPH_SIZES[-1]), list(PIECEWISE_GRAPH_SIZES))
    spans = [min(size, max_spans) for size in sizes]
    return [StepShape(size, n, n, SHORT_SPAN, None) for size, n in zip(sizes, spans, strict=True)]


def _up_to(largest: int, sizes: list[int]) -> list[int]:
    return [size for size in sizes if size < largest] + [largest]


class Graph:
    def __init__(
        self, shape: StepShape, inputs: Tensor, compute: Compute, memory: "torch.cuda._POOL_HANDLE"
    ) -> None:
        self.inputs = inputs
        self._pieces: list[torch.cuda.CUDAGraph] = []

        def begin() -> None:
            self._pieces.append(torch.cuda.CUDAGraph())
            self._pieces[-1].capture_begin(memory, "thread_local")  # other threads may be copying

        def cut(layer: int) -> None:
            if shape.chunks is None:
                self._pieces[-1].capture_end()
                begin()

        compute(inputs, shape, lambda layer: None)  # nothing can be compiled during a capture
        torch.cuda.current_stream().synchronize()
        begin()
        self._output = compute(inputs, shape, cut)
        self._pieces[-1].capture_end()

    def replay(self, written: Written) -> Tensor:
        """Computes whatever is in `inputs`."""
        for layer, piece in enumerate(self._pieces[:-1]):
            piece.replay()
            written(layer)
        self._pieces[-1].replay()
        return self._output

    def destroy(self) -> None:
        for piece in self._pieces:
            piece.reset()


class StepGraphs:
    def __init__(self, max_spans: int, max_tokens: int) -> None:
        self._memory, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
        self._mixed, self._decode = mixed_shapes(max_spans, max_tokens), decode_shapes(max_spans)
        self._graphs: dict[StepShape, Graph] = {}

    @property
    def shapes(self) -> list[StepShape]:
        """From the largest down: captured in this order, the others reuse its memory."""
        return [*reversed(self._mixed), *reversed(self._decode)]

    def fit(self, shape: StepShape, by_layer: bool) -> StepShape | None:
        """That of the smallest graph that takes such a step, if there is one."""
        shapes = self._decode if shape.is_all_singles and not by_layer else self._mixed
        index = bisect_left(shapes, shape.tokens, key=lambda each: each.tokens)
        return shapes[index] if index < len(shapes) else None

    def get(
        self, shape: StepShape, blank_inputs: Callable[[StepShape], Tensor], compute: Compute
    ) -> Graph:
        """Captures it if this is its first use."""
        if (graph := self._graphs.get(shape)) is None:
            self._stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self._stream):
                graph = Graph(shape, blank_inputs(shape), compute, self._memory)
            self._graphs[shape] = graph
        return graph

    def destroy(self) -> None:
        """Destroys every graph now, whoever still refers to it."""
        while self._graphs:
            self._graphs.popitem()[1].destroy()
