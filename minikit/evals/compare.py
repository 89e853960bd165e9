"""Sets two runs side by side, task by task."""

from statistics import fmean

from minikit.evals.results import VERSION, Results, differences, means
from minikit.evals.scores import sign_test, wilson_interval
from typedefs import Json, SetupError


def compare(first: Results, second: Results) -> Json:
    """Only tasks that are the same in both, and scored in both, count. Pairs are [A, B]."""
    before, after = first.shares(), second.shares()
    shared = [task for task in before if task in after and first.tasks[task] == second.tasks[task]]
    if not shared:
        raise SetupError("The runs have scored no task in common. Run both on the same tasks.")
    rates = [fmean(shares[task] for task in shared) for shares in (before, after)]
    better = sum(after[task] > before[task] for task in shared)
    worse = sum(after[task] < before[task] for task in shared)
    return {
        "version": VERSION,
        "settings": differences(first.settings, second.settings),
        "tasks": {task: [before[task], after[task]] for task in shared},
        "left_out": sorted({*first.tasks, *second.tasks} - {*shared}),
        "pass_rate": rates,
        "interval": [wilson_interval(rate, len(shared)) for rate in rates],
        "mean": [means(run.scored(*shared)) for run in (first, second)],
        "conduct_rate": [run.conduct_rate(*shared) for run in (first, second)],
        "better": better,
        "worse": worse,
        "p_value": sign_test(better, worse),
    }
