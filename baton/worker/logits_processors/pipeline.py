"""Runs the logits processors of each sequence, and batches their edits for a step."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from baton.core.request import Request
from baton.worker.grammar.compiler import GrammarCompiler, GrammarError
from baton.worker.grammar.matchers import MaskPendingError
from baton.worker.logits_processors.base import LogitsProcessor
from baton.worker.logits_processors.edits import Edit
from baton.worker.logits_processors.registry import LOGITS_PROCESSORS


class ProcessorPipeline:
    """The logits processors of one sequence.

    It is cheap to construct. `catch_up` and `next_edits` do the work, on the sampler's thread.
    """

    def __init__(self, request: Request, compiler: GrammarCompiler) -> None:
        self._request = request
        self._compiler = compiler
        self._processors: dict[int, LogitsProcessor] = {}  # by index in LOGITS_PROCESSORS
        self._new_token_ids = list(request.token_ids[request.prompt_len :])
        self._num_tokens = len(request.token_ids)
        self._drafts: list[int] = []  # of the span that it is asked about
        self._last_drafts: dict[int, int] = {}  # by position, of the last span that had any
        self.is_deferred = False  # its last mask was late, so that token will be sampled again

    @property
    def may_defer(self) -> bool:
        """False for its first token on this node, which a hand-off or a fork may be waiting for."""
        return self._num_tokens > len(self._request.token_ids)

    def follows_deferred(self, start: int) -> bool:
        """Whether a span from position `start` has a discarded token as its input."""
        return self.is_deferred and start >= self._num_tokens

    def add_tokens(self, start: int, token_ids: Sequence[int], drafts: list[int]) -> None:
        """Takes the sequence's tokens from position `start`, and the drafts that follow them.

        It skips the tokens that it has seen. Any that it lacks before `start` are accepted drafts.
        """
        new = [self._last_drafts[position] for position in range(self._num_tokens, start)]
        new += token_ids[max(self._num_tokens - start, 0) :]
        self._new_token_ids += new
        self._num_tokens += len(new)
        self._drafts = drafts
        if drafts:
            self._last_drafts = dict(enumerate(drafts, self._num_tokens))

    def catch_up(self) -> None:
        """Creates the processors if need be, and feeds them the new tokens."""
        if not self._processors:
            request = self._request
            params, prompt = request.params, request.token_ids[: request.prompt_len]
            self._processors = {
                order: kind(params, prompt, self._compiler)
                for order, kind in enumerate(LOGITS_PROCESSORS)
                if kind.applies(params)
            }
        token_ids, self._new_token_ids = self._new_token_ids, []
        for processor in self._processors.values():
            for token_id in token_ids:
                processor.accept_token(token_id)
            processor.expect_drafts(self._drafts)

    def next_edits(self) -> list[dict[int, Edit | None]]:
        """Returns the edits for the next token, and after each draft that may be accepted.

        Those for one token are by the order of their processors.
        """
        processors = self._processors
        edits = [{order: processor.next_edit() for order, processor in processors.items()}]
        if self._drafts:
            columns = (processor.draft_edits(self._drafts) for processor in processors.values())
            rows = zip(*columns, strict=False)
            edits += (dict(zip(processors, row, strict=True)) for row in rows)
        return edits


class StepEdits:
    """The edits to a matrix of logits, grouped so that each processor takes one batched call."""

    def __init__(
        self,
        pipelines: Mapping[int, ProcessorPipeline],
        skipped: set[int],
        compiler: GrammarCompiler,
    ) -> None:
        """`pipelines` are by row of the matrix, and the rows of a span's drafts follow its own.

        The `skipped` rows get no token in this step.
        """
        self.failures: dict[int, str] = {}  # rows whose grammar cannot be met
        self.deferred = set(skipped)  # rows that get no token, since a grammar's mask was late
        self.max_accepted: dict[int, int] = {}  # by row: how many of its drafts have edits
        self._batches: defaultdict[tuple[int, type[Edit]], dict[int, Any]] = defaultdict(dict)
        # All catch up first, so that their grammars' masks take a single round trip.
        waiting = {row: pipeline for row, pipeline in pipelines.items() if row not in skipped}
        for row, pipeline in list(waiting.items()):
            try:
                pipeline.catch_up()
            except GrammarError as error:
                self.failures[row] = str(error)
                del waiting[row]
        while waiting:
            compiler.compute_masks()
            waiting = {row: each for row, each in waiting.items() if not self._try_add(row, each)}

    def _try_add(self, row: int, pipeline: ProcessorPipeline) -> bool:
        """Adds a row's edits. Returns False if the step has to wait longer for its mask."""
        pipeline.is_deferred = False
        try:
            for offset, edits in enumerate(pipeline.next_edits()):
                self.max_accepted[row] = offset
                for order, edit in edits.items():
                    if edit is not None:
                        self._batches[order, type(edit)][row + offset] = edit
        except GrammarError as error:
            self.failures[row] = str(error)
        except MaskPendingError:
            if not pipeline.may_defer:
                return False
            pipeline.is_deferred = True
            self.deferred.add(row)
        return True

    def __bool__(self) -> bool:
        return bool(self._batches)

    def apply(self, logits: Tensor) -> None:
        """Edits float32 logits in place."""
        for (_, kind), edits in sorted(self._batches.items(), key=lambda batch: batch[0][0]):
            kind.apply(logits, list(edits), list(edits.values()))
