"""Decides which layouts to simulate, and in what order."""

from collections.abc import Callable, Iterable
from concurrent.futures import Executor, as_completed
from dataclasses import dataclass, field
from functools import partial
from itertools import product

from baton_cli.planner.layouts import Layout, mixed_layouts, splits
from baton_cli.planner.trials import Rated, Trials

# So many pairs of sizes face the same bar at once. It is fixed, so that cores change no answer.
_WAVE = 4
_NEIGHBOURS = -1, 1  # of the best split, in strides
_STRIDES = 8  # in all the splits of two sizes

Task = Callable[[], list[Rated]]


@dataclass
class Findings:
    splits: int  # that were considered
    goodputs: dict[Layout, float] = field(default_factory=dict)  # of those that were rated
    confirmed: dict[Layout, float] = field(default_factory=dict)

    def ranking(self) -> list[Rated]:
        """Among equals, mixed nodes come first, then fewer GPUs, and then fewer flags."""

        def rank(rated: Rated) -> tuple[float, ...]:
            layout, goodput = rated
            return -goodput, not layout.mixed.nodes, layout.gpus, layout.is_sized

        return sorted((Rated(*pair) for pair in self.goodputs.items()), key=rank)

    def best(self, is_mixed: bool | None = None) -> Rated | None:
        served = (rated for rated in self.ranking() if rated.goodput)
        return next((r for r in served if is_mixed in (None, bool(r.layout.mixed.nodes))), None)


def search(
    trials: Trials,
    gpus: int,
    workers: Executor,
    confirm: bool = False,
    progress: Callable[[int, int], None] = lambda done, total: None,
) -> Findings:
    """Rates every mixed layout, the best with sized steps, the best split and some beside it."""
    mixed = sorted(mixed_layouts(gpus, trials.shapes), key=trials.promise, reverse=True)
    families = [each for pair in product(trials.shapes, repeat=2) if (each := splits(gpus, *pair))]
    families.sort(key=lambda family: -max(map(trials.promise, family)))
    findings = Findings(sum(map(len, families)))
    done, total = 0, len(mixed) + len(families) + len(_NEIGHBOURS) + 1 + 2 * confirm

    def run(tasks: Iterable[Task]) -> list[Rated]:
        nonlocal done
        futures = [workers.submit(task) for task in tasks]
        for _ in as_completed(futures):
            progress(done := done + 1, total)
        return [rated for future in futures for rated in future.result()]

    def challenges(wave: list[list[Layout]]) -> list[Task]:
        best = findings.best(is_mixed=False)
        return [partial(trials.challenge, family, best.goodput if best else 0.0) for family in wave]

    hopeful = [family for family in families if any(map(trials.ceiling, family))]
    done += len(families) - len(hopeful)
    findings.goodputs.update(run([*challenges(hopeful[:1]), partial(trials.rate, mixed[0])]))
    for at in range(1, len(hopeful), _WAVE):
        findings.goodputs.update(run(challenges(hopeful[at : at + _WAVE])))

    best = findings.best(is_mixed=True)
    tasks: list[Task] = [partial(trials.size_steps, mixed, best.goodput if best else 0.0)]
    for layout in mixed[1:]:
        tasks.append(
            partial(trials.compare, layout, best) if best else partial(trials.rate, layout)
        )
    if best := findings.best(is_mixed=False):
        [family] = [family for family in families if best.layout in family]
        at, stride = family.index(best.layout), max(len(family) // _STRIDES, 1)
        near = [family[i] for n in _NEIGHBOURS if 0 <= (i := at + n * stride) < len(family)]
        tasks += [partial(trials.compare, n, best) for n in near if n not in findings.goodputs]
    findings.goodputs.update(run(tasks))
    if confirm:
        finalists = filter(None, map(findings.best, (False, True)))
        findings.confirmed.update(run(partial(trials.confirm, rated) for rated in finalists))
    return findings
