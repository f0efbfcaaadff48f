"""Static memory planning, on random Plans."""

from itertools import combinations

import numpy as np

from gpuconv.kernels.ir.kernel import Parameters
from gpuconv.kernels.ir.plan import Allocate, EachTile, Launch, Plan, launches_of, with_lifetimes
from gpuconv.kernels.ir.tiles import OVERHANG, PIECE_LENGTH, tile_arguments
from gpuconv.kernels.runtime.arena import ALIGNMENT, fit


def random_plan(random):
    buffers = [
        Allocate(
            f"b{n}",
            random.choice(["index", "index", "tile", "piece", "worker", "copy"]),
            "node",
            int(random.integers(1, 3000)),
        )
        for n in range(random.integers(2, 25))
    ]

    def launch(at):
        near = {f"b{n}" for n in random.normal(at * len(buffers), 3, size=3).astype(int)}
        return Launch("kernel", "node", 1, Parameters(tuple(near), (), (), ()), 1, False, False, 1)

    places = np.linspace(0, 1, random.integers(2, 25))
    work = [EachTile((launch(at), launch(at))) if random.random() < 0.2 else launch(at) for at in places]
    return Plan(tuple(with_lifetimes(work, buffers)), (), (), 8, 10_000, owners=("node",))


def test_live_buffers_never_overlap_and_little_is_wasted():
    ratios = []
    for seed in range(300):
        random = np.random.default_rng(seed)
        plan = random_plan(random)
        arena = fit(lambda unpacked, plan=plan: plan, {"node": int(random.integers(50, 500)), "edge": 2000}, None, 4)
        blocks = {block.name: block for block in arena.buffers}
        # Lifetimes are worked out afresh, from the launches. All that a loop uses is live throughout it.
        steps = [{n for launch in launches_of(step) for n in launch.parameters.names} for step in plan.commands]
        peak = 0
        for at in range(len(steps)):
            live = [blocks[name] for name in set().union(*steps[: at + 1]) & set().union(*steps[at:]) & blocks.keys()]
            for first, second in combinations(sorted(live, key=lambda block: block.offset), 2):
                assert first.offset + first.size <= second.offset
            assert all(block.offset % ALIGNMENT == 0 and block.offset + block.size <= arena.size for block in live)
            peak = max(peak, sum(block.size for block in live))
        ratios += [arena.size / peak] if peak else []
    assert len(ratios) > 250 and np.mean(ratios) < 1.1


def test_rounds_run_each_launch_once_and_each_loop_for_each_tile():
    for seed in range(50):
        plan = random_plan(np.random.default_rng(seed))
        tile, edges = (
            (1 + seed % 3) * PIECE_LENGTH,
            [5 * PIECE_LENGTH + 3, 12 * PIECE_LENGTH, 1, 3 * PIECE_LENGTH, 99 * PIECE_LENGTH - 1][seed % 5],
        )
        counts = {"node": 10, "edge": edges}
        whole = fit(lambda unpacked, plan=plan: plan, counts, None, 1)
        arena = type(whole)(**vars(whole) | {"tile": tile})
        found = []
        for numbers, values, repeats in arena.rounds():
            for begin in range(values["tile_begin"], edges + 1, tile)[:repeats]:
                found += [(number, begin) for number in numbers]
                moved = {name: values[name] + begin - values["tile_begin"] for name in ("tile_begin", "tile_end")}
                assert tile_arguments(arena.counts, tile, begin, OVERHANG).items() <= (values | moved).items()
        assert len(list(arena.rounds())) <= 1 + 5 * sum(isinstance(step, EachTile) for step in plan.commands)
        expected, first = [], 0
        for step in plan.commands:
            numbers = range(first, first := first + len(launches_of(step)))
            begins = range(0, edges, tile) if isinstance(step, EachTile) else [None]
            expected += [(number, begin) for begin in begins for number in numbers]
        assert all(n == m and begin in (None, at) for (n, at), (m, begin) in zip(found, expected, strict=True))
