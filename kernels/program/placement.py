"""Places a Program's values in one arena, and writes the Script that runs it.

The arena starts with the values that have rows for all atoms. After them, each worker has a stretch for one tile.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from ..codegen.routines import FIRST, GEOMETRY_WIDTH, TOTALS_WIDTH, Routine
from ..dtypes import computing_size
from ..form.csr import lookup_name
from ..form.form import EDGE, RECEIVER, SENDER, SHARED
from ..form.problem import Problem
from ..form.terms import TYPES
from ..ir.kernel import COPIES, EXTRA_PIECES, count_of, expected_rows
from ..ir.plan import WORKSPACE, Plan
from ..ir.script import Argument, Phase, Run, Script, Variable
from ..ir.tiles import PADDED_TILE, TILE, TILE_BEGIN, TILE_END, TILE_LENGTH
from ..runtime.arena import ALIGNMENT, Buffer, fit, pack
from ..schedule.storage import partial_name, pitch
from ..tuning import Tuning
from .program import GEOMETRY, Call, Program
from .sizes import ADDRESSES, SPECIES, Sizes, Tile, tile_lengths

_ROWS, _INDEX_BYTES = Argument(0, 1, Variable.ROWS), 4
# The rows in a CPU's tile, in a phase that does little with each.
_LIGHT_TILE = 128


class Exchange(NamedTuple):
    """Before a phase, owners send a value's rows to their ghosts; or, in `reverse`, add those of their ghosts."""

    phase: int
    reverse: bool
    offset: int
    pitch: int
    width: int


class _Place(NamedTuple):
    """An argument that points into a buffer of the arena, which has no offset yet."""

    buffer: str
    tile_bytes: int = 0
    offset: int = 0


_Arguments = dict[str, Argument | _Place]


class _Pending(NamedTuple):
    problem: Problem | Routine
    arguments: _Arguments
    ordered: bool = False


_Phase = tuple[int, int, list[_Pending]]
"""Its rows, those of a tile, and its runs."""


def _given(name: str, offset: int = 0, tile_bytes: int = 0) -> Argument:
    return Argument(offset, tile_bytes, Variable.TILE, ADDRESSES.index(name))


class Placement:
    def __init__(
        self,
        program: Program,
        plan_of: Callable[[Problem | Routine], Plan],
        tuning: Tuning,
        sizes: Sizes,
        tile: Tile,
        phases: Sequence[list[Call]],
        widths: Mapping[str, int],
    ) -> None:
        self._program, self._plan_of, self._sizes, self.tile, self._widths = program, plan_of, sizes, tile, widths
        self._itemsize, self._gpu = computing_size(program.dtype), tuning.warps
        tuning = replace(tuning, itemsize=self._itemsize)
        self._pitches = {name: width if width == 1 else pitch(width, tuning) for name, width in widths.items()}
        scattered = [call.scattered for phase in phases for call in phase if call.scattered]
        writers = Counter(name for phase in phases for call in phase for name in call.writes.values())
        self._in_place = self._gpu and tile.atoms == sizes.atoms and all(writers[name] == 1 for name in scattered)
        """Whether a tile's senders are the atoms themselves, so that no rows have to be gathered or committed."""

        uses = Counter(name for phase in phases for name in set().union(*(call.values for call in phase)))
        with_ghosts = {name for phase in phases for call in phase for name in (call.gathered, call.scattered)}
        self._all_rows = {name for name in widths if uses[name] > 1 or name in (program.energy, *with_ghosts)}
        edge_bytes = sizes.candidates * GEOMETRY_WIDTH * self._itemsize
        self._shared_sizes = {
            **{n: self._row_bytes(n) * (sizes.senders if n in with_ghosts else sizes.atoms) for n in self._all_rows},
            GEOMETRY: edge_bytes,
            partial_name(GEOMETRY): edge_bytes,
            TYPES: sizes.candidates * _INDEX_BYTES,
            "shares": 8 * TOTALS_WIDTH * sizes.atoms,
            "run_sums": 8 * TOTALS_WIDTH * sizes.runs,
        }
        self._local_sizes: dict[str, int] = {}
        self._phases, written = [self._measuring()], set[str]()
        uncleared = set() if self._in_place else set(scattered)
        self._exchanged: dict[tuple[str, bool], int] = {}
        """Before a value's first gather, and after its last scatter. All ranks have them in the order of the Calls."""
        for calls in phases:
            for call in calls:
                if call.scattered in uncleared:
                    uncleared.remove(call.scattered)
                    # Any other kind of Call writes the rows of atoms only, and not those of ghosts.
                    if (first := sizes.atoms * (call.scattered in written)) < sizes.senders:
                        self._phases.append(self._clearing(call.scattered, first))
                written.update(call.writes.values())
            for call in calls if sizes.exchanges else ():
                if call.gathered:
                    self._exchanged.setdefault((call.gathered, False), len(self._phases))
                if call.scattered:
                    self._exchanged.pop((call.scattered, True), None)
                    self._exchanged[call.scattered, True] = len(self._phases) + 1
            self._phases.append((sizes.atoms, tile.atoms, self._runs(calls)))
        self._phases += self._summing()

        shared = _buffers([[run.arguments for run in runs] for *_, runs in self._phases], self._shared_sizes)
        self.shared, self.shared_bytes = _packed(shared, 0)
        self._locals = [
            _packed(_buffers([[run.arguments] for run in runs], self._local_sizes), ALIGNMENT)
            for *_, runs in self._phases
        ]
        self.worker_bytes = max(size for _, size in self._locals)

    def script(self) -> Script:
        shared, phases = {buffer.name: buffer.offset for buffer in self.shared}, []
        variables = Argument(self.shared_bytes, self.worker_bytes, Variable.WORKER, 0)
        for (rows, tile, runs), (buffers, _) in zip(self._phases, self._locals, strict=True):
            local = {buffer.name: variables.plus(buffer.offset) for buffer in buffers} | {"variables": variables}

            def final(one: Argument | _Place, local: Mapping[str, Argument] = local) -> Argument:
                if isinstance(one, Argument):
                    return one
                return local.get(one.buffer) or _given(WORKSPACE, shared[one.buffer] + one.offset, one.tile_bytes)

            done = (
                Run(problem, {n: final(one) for n, one in given.items()}, ordered) for problem, given, ordered in runs
            )
            phases.append(Phase(rows, tile, tuple(done)))
        return Script(tuple(phases), variables)

    def exchanges(self) -> tuple[Exchange, ...]:
        offsets = {buffer.name: buffer.offset for buffer in self.shared}
        found = self._exchanged.items()
        return tuple(Exchange(at, back, offsets[n], self._pitches[n], self._widths[n]) for (n, back), at in found)

    def _row_bytes(self, name: str) -> int:
        return self._pitches[name] * self._itemsize

    def _local(self, name: str, size: int) -> _Place:
        self._local_sizes[name] = max(size, self._local_sizes.get(name, 0))
        return _Place(name)

    def _routine(self, name: str, tile: int, more: _Arguments, width: int = 0) -> _Pending:
        """Arrays that `more` does not name are the Program's own of that name."""
        plan = self._plan_of(routine := Routine(name, self._program.dtype, width))
        arrays = {n: _Place(n) if n in self._shared_sizes else _given(n) for n in plan.addresses if n not in more}
        counts = {count_of(RECEIVER).text: _ROWS, FIRST.text: Argument(0, tile, Variable.TILE)}
        return _Pending(routine, {**arrays, **counts, **more}, name == "commit")

    def _over_rows(self, name: str, rows: int, more: _Arguments, width: int = 0) -> _Phase:
        tile = rows if self._gpu else _LIGHT_TILE
        return rows, tile, [self._routine(name, tile, more, width)]

    def _clearing(self, name: str, first: int) -> _Phase:
        rows: _Arguments = {
            "target": _Place(name, _LIGHT_TILE * self._row_bytes(name), first * self._row_bytes(name)),
            "target_stride": Argument(self._pitches[name]),
        }
        return self._over_rows("clear", self._sizes.senders - first, rows, self._widths[name])

    def _measuring(self) -> _Phase:
        return self._over_rows("measure", self._sizes.atoms, {"species_count": Argument(self._sizes.species)})

    def _summing(self) -> list[_Phase]:
        sizes, energies = self._sizes, 8 * TOTALS_WIDTH * self._sizes.structures
        results = {"energies": _given("results", energies), "forces": _given("results", energies + 8 * sizes.atoms)}
        atoms: _Arguments = {"energy": _Place(self._program.energy), "own_count": Argument(sizes.atoms), **results}

        def sums(what: str, rows: int, source: str, target: Argument | _Place) -> _Phase:
            lists = {name: _given(f"{what}_{name}") for name in ("offsets", "members")}
            return self._over_rows("sum_runs", rows, {"source": _Place(source), "target": target, **lists})

        return [
            self._over_rows("sum_forces", sizes.senders, atoms),
            sums("run", sizes.runs, "shares", _Place("run_sums")),
            sums("structure", sizes.structures, "run_sums", _given("results")),
        ]

    def _runs(self, calls: Sequence[Call]) -> list[_Pending]:
        """To scatter, a tile has senders of its own: it gathers their rows, and commits its sums to them."""
        tile, runs = self.tile, list[_Pending]()
        own_senders = not self._in_place and (self._gpu or any(call.scattered for call in calls))
        lengths = tile_lengths(tile)
        lists: _Arguments = {name: _given(name, 0, _INDEX_BYTES * length) for name, length in lengths.items()}
        edges, senders = Argument(tile.edges), Argument(tile.senders)
        if not self._gpu:
            lists = {
                name: self._local(name, _INDEX_BYTES * (n + 1))
                for name, n in lengths.items()
                if "_by_sender" not in name
            }
            edges, senders = Argument(0, 1, Variable.EDGES), Argument(0, 1, Variable.SENDERS)
        counts: _Arguments = {
            count_of(EDGE).text: edges,
            count_of(SENDER).text: senders,
            "variables": _Place("variables"),
        }

        def moving(name: str, value: str, source: _Place, target: _Place) -> _Pending:
            strides = dict.fromkeys(("source_stride", "target_stride"), Argument(self._pitches[value]))
            arrays = {"source": source, "target": target, "members": lists["members"]}
            return self._routine(name, tile.atoms, {**arrays, **strides, **counts}, self._widths[value])

        listed, gathered = self._gpu, set[str]()
        for call in calls:
            arrays = self._arrays({**call.reads, **call.writes})
            if not call.over_edges:
                species = _given("species_in_order", 0, _INDEX_BYTES * tile.atoms)
                arrays |= {TYPES: species, lookup_name(EDGE, SPECIES): species}
                runs.append(self._planned(call, arrays, _ROWS, Argument(), Tile(tile.atoms, tile.atoms, 0)))
                continue
            if not listed:
                listed = True
                runs.append(self._routine("list_edges", tile.atoms, lists | counts))
                if own_senders:
                    slots = self._local("slots", _INDEX_BYTES * self._sizes.senders)
                    runs.append(self._routine("number_senders", tile.atoms, {**lists, **counts, "slots": slots}))
            commits = []
            for operand, name in (("x", call.gathered), (partial_name("x"), call.scattered)):
                if name and own_senders:
                    arrays[operand] = rows = self._local(f"{name}_senders", tile.senders * self._row_bytes(name))
                    if name == call.scattered:
                        commits.append(moving("commit", name, rows, _Place(name)))
                    elif name not in gathered:
                        gathered.add(name)
                        runs.append(moving("gather", name, _Place(name), rows))
                elif name:
                    arrays[operand] = _Place(name)
            runs += [self._planned(call, {**arrays, **lists, TYPES: _Place(TYPES)}, edges, senders, tile), *commits]
        return runs

    def _arrays(self, values: Mapping[str, str]) -> _Arguments:
        """Each array's first row in the tile, and its stride."""
        arguments: _Arguments = {}
        for array, name in values.items():
            place: Argument | _Place = _Place(name)
            stride = self._pitches.get(name, GEOMETRY_WIDTH)
            if name in self._program.constants:
                offset, stride = self._program.constants[name]
                place = _given("constants", offset * self._itemsize)
            elif name in self._all_rows:
                place = _Place(name, self.tile.atoms * self._row_bytes(name))
            elif name in self._widths:
                self._local(name, self.tile.atoms * self._row_bytes(name))
            arguments |= {array: place, f"{array}_stride": Argument(stride)}
        return arguments

    def _planned(self, call: Call, arrays: _Arguments, edges: Argument, senders: Argument, room: Tile) -> _Pending:
        """Adds what a Form's kernels expect of a call with one tile of edges."""
        plan = self._plan_of(call.problem)
        arena = fit(lambda _: plan, {RECEIVER: room.atoms, SENDER: room.senders, EDGE: room.edges}, None, 1)
        counts = {RECEIVER: _ROWS, SENDER: senders, SHARED: Argument(1), EXTRA_PIECES: Argument()}
        counts |= dict.fromkeys((EDGE, TILE, PADDED_TILE), edges)
        scalars = {name(index).text: count for index, count in counts.items() for name in (count_of, expected_rows)}
        scalars |= {TILE_BEGIN.text: Argument(), TILE_END.text: edges.plus(1), TILE_LENGTH.text: Argument(room.edges)}
        scalars |= {COPIES.text: Argument(1), **{buffer.name: Argument(buffer.offset) for buffer in arena.buffers}}
        self._local_sizes[scratch := f"scratch{len(self._local_sizes)}"] = arena.size
        return _Pending(call.problem, {**arrays, **scalars, WORKSPACE: _Place(scratch)})


def _buffers(times: Sequence[Iterable[_Arguments]], sizes: Mapping[str, int]) -> list[Buffer]:
    """Those of `sizes` that are used, each alive from its first time to its last."""
    found: dict[str, Buffer] = {}
    for time, runs in enumerate(times):
        for name in (one.buffer for arguments in runs for one in arguments.values() if isinstance(one, _Place)):
            if name in sizes:
                found[name] = found.get(name, Buffer(name, sizes[name], time, 0))._replace(end=time + 1)
    return list(found.values())


def _packed(buffers: Sequence[Buffer], start: int) -> tuple[tuple[Buffer, ...], int]:
    placed, size = pack(buffers)
    return tuple(b._replace(offset=b.offset + start) for b in placed), start + size + -size % ALIGNMENT
