"""Decides which layouts to simulate, and in what order."""

from collections.abc import Callable, Iterable
from concurrent.futures import Executor, as_completed
from dataclasses import dataclass, field
from functools import partial
from itertools import product

from baton_cli.planner.evaluator import LayoutEvaluator, RatedLayout
from baton_cli.planner.layouts import Layout, mixed_layouts, splits

# A group is the splits of one pair of node sizes. This many are searched in parallel against the
# same best goodput. The number is fixed, so that the result does not depend on the core count.
_GROUPS_AT_ONCE = 4
_NEIGHBOURS = -1, 1  # splits to rate beside the best one, in strides
_STRIDES = 8  # across one group

Task = Callable[[], list[RatedLayout]]


@dataclass
class SearchResult:
    """The layouts that a search has rated."""

    splits: int  # how many were considered
    goodputs: dict[Layout, float] = field(default_factory=dict)
    confirmed: dict[Layout, float] = field(default_factory=dict)  # goodputs from --confirm

    def ranking(self) -> list[RatedLayout]:
        """Returns the best first. Ties go to mixed nodes, then fewer GPUs, then fewer flags."""

        def rank(rated: RatedLayout) -> tuple[float, ...]:
            layout, goodput = rated
            return -goodput, not layout.mixed.nodes, layout.gpus, layout.has_sized_steps

        return sorted((RatedLayout(*pair) for pair in self.goodputs.items()), key=rank)

    def best(self, is_mixed: bool | None = None) -> RatedLayout | None:
        """Returns the best layout with any goodput, of one kind if `is_mixed` is given."""
        served = (rated for rated in self.ranking() if rated.goodput)
        return next((r for r in served if is_mixed in (None, bool(r.layout.mixed.nodes))), None)


def search(
    evaluator: LayoutEvaluator,
    gpus: int,
    workers: Executor,
    confirm: bool = False,
    progress: Callable[[int, int], None] = lambda done, total: None,
) -> SearchResult:
    """Rates all mixed layouts, the best with sized steps, the best split and its neighbours."""
    mixed = sorted(
        mixed_layouts(gpus, evaluator.shapes), key=evaluator.expected_goodput, reverse=True
    )
    split_groups = [
        each for pair in product(evaluator.shapes, repeat=2) if (each := splits(gpus, *pair))
    ]
    split_groups.sort(key=lambda group: -max(map(evaluator.expected_goodput, group)))
    result = SearchResult(sum(map(len, split_groups)))
    done, total = 0, len(mixed) + len(split_groups) + len(_NEIGHBOURS) + 1 + 2 * confirm

    def run(tasks: Iterable[Task]) -> list[RatedLayout]:
        nonlocal done
        futures = [workers.submit(task) for task in tasks]
        for _ in as_completed(futures):
            progress(done := done + 1, total)
        return [rated for future in futures for rated in future.result()]

    def split_tasks(groups: list[list[Layout]]) -> list[Task]:
        best = result.best(is_mixed=False)
        return [
            partial(evaluator.best_splits, group, best.goodput if best else 0.0) for group in groups
        ]

    feasible = [group for group in split_groups if any(map(evaluator.upper_bound, group))]
    done += len(split_groups) - len(feasible)
    result.goodputs.update(run([*split_tasks(feasible[:1]), partial(evaluator.rate, mixed[0])]))
    for at in range(1, len(feasible), _GROUPS_AT_ONCE):
        result.goodputs.update(run(split_tasks(feasible[at : at + _GROUPS_AT_ONCE])))

    best = result.best(is_mixed=True)
    tasks: list[Task] = [
        partial(evaluator.best_sized_layouts, mixed, best.goodput if best else 0.0)
    ]
    for layout in mixed[1:]:
        tasks.append(
            partial(evaluator.compare, layout, best) if best else partial(evaluator.rate, layout)
        )
    if best := result.best(is_mixed=False):
        [group] = [group for group in split_groups if best.layout in group]
        at, stride = group.index(best.layout), max(len(group) // _STRIDES, 1)
        near = [group[i] for n in _NEIGHBOURS if 0 <= (i := at + n * stride) < len(group)]
        tasks += [partial(evaluator.compare, n, best) for n in near if n not in result.goodputs]
    result.goodputs.update(run(tasks))
    if confirm:
        finalists = filter(None, map(result.best, (False, True)))
        result.confirmed.update(run(partial(evaluator.confirm, rated) for rated in finalists))
    return result
