"""`gpuconv bench`: checks the flags, runs the benchmark that they choose, and prints its results."""

from __future__ import annotations

import argparse
import json
from collections.abc import Sequence

from .. import Options
from .._arguments import choice, integer
from .._bench import models, problems, ranks, structures
from .._bench.peers import ADAPTERS, PEERS
from .._bench.run import Benchmark, run
from .._bench.studies import STUDIES
from .._bench.table import render
from .._bench.worker import OWN
from ..interop import named_device
from .parser import DEFAULT_ATOMS, DEFAULT_PROBLEM, make_parser

_FINE = ("ok", "not installed")


def command(arguments: argparse.Namespace) -> int:
    names = arguments.problem or [DEFAULT_PROBLEM]
    names = list(dict.fromkeys(n for name in names for n in (problems.table() if name == "all" else [name])))
    for name in names:
        problems.problem(name)
    listed = {"all": list(PEERS), "none": []}.get(arguments.peers, arguments.peers.split(","))
    peers = [choice("--peers", name.strip(), list(PEERS)) for name in dict.fromkeys(listed)]
    studies = [choice("--study", name, list(STUDIES)) for name in dict.fromkeys(arguments.study or ())]
    Options(threads=arguments.threads)  # Refuses a bad --threads.
    if not (0 <= arguments.seconds < arguments.timeout <= 1e6):
        raise ValueError(
            f"--seconds is {arguments.seconds} and --timeout is {arguments.timeout}; "
            "expected 0 <= seconds < timeout <= 1e6"
        )
    if arguments.ranks is not None:
        return _bench_ranks(arguments, names)
    named_device(arguments.device)
    if arguments.model or arguments.no_stock:
        return _bench_models(arguments)
    larger = None
    if arguments.structure is None:
        atoms = DEFAULT_ATOMS if arguments.atoms is None else arguments.atoms
        neighbours = structures.silicon(atoms, arguments.cutoff)
        larger = structures.silicon(10 * atoms, arguments.cutoff) if arguments.scaling else None
    elif arguments.atoms is not None or arguments.scaling:
        raise ValueError(f"STRUCTURE is {str(arguments.structure)!r}; expected none with --atoms or --scaling")
    else:
        neighbours = structures.read(arguments.structure, arguments.cutoff)
    neighbours.expect_edges()
    benchmark = Benchmark(
        names,
        peers,
        arguments.device,
        arguments.dtype,
        arguments.threads,
        arguments.seconds,
        arguments.timeout,
        arguments.frameworks,
        studies,
    )
    results = run(benchmark, neighbours, larger)
    print(json.dumps(results, indent=2) if arguments.json else render(results))
    ours = (OWN, *ADAPTERS, *STUDIES)
    tables = [found.get("studies") or found["contenders"] for found in results["problems"].values()]
    return int(any(one["status"] not in _FINE for table in tables for name, one in table.items() if name in ours))


def _bench_models(arguments: argparse.Namespace) -> int:
    if not arguments.model:
        raise ValueError("--no-stock is given alone; expected it with --model")
    defaults = vars(make_parser().parse_args(["bench"]))
    used = {"model", "no_stock", "atoms", "device", "threads", "seconds", "timeout", "json"}
    for name in sorted(defaults.keys() - used):
        if (value := getattr(arguments, name)) != defaults[name]:
            option = "STRUCTURE" if name == "structure" else f"--{name}"
            raise ValueError(f"{option} is {value}; expected none with --model, which runs float32 silicon")
    atoms = DEFAULT_ATOMS if arguments.atoms is None else arguments.atoms
    benchmark = models.ModelBenchmark(atoms, arguments.device, arguments.threads, arguments.seconds, arguments.timeout)
    results = models.run(arguments.model, benchmark, stock=not arguments.no_stock)
    print(json.dumps(results, indent=2) if arguments.json else models.render(results))
    return int(not models.passed(results))


def _bench_ranks(arguments: argparse.Namespace, names: Sequence[str]) -> int:
    count = integer("--ranks", arguments.ranks, 2, ranks.MOST_RANKS)
    others = ("structure", "scaling", "frameworks", "study", "model", "no_stock")
    if arguments.device != "cpu" or any(getattr(arguments, name) for name in others):
        raise ValueError(
            "--ranks is given; expected no STRUCTURE, --scaling, --frameworks, --study, --model or --device cuda"
        )
    benchmark = ranks.RanksBenchmark(names[0], arguments.dtype, arguments.threads, arguments.seconds, arguments.timeout)
    atoms = ranks.DEFAULT_ATOMS if arguments.atoms is None else arguments.atoms
    results = ranks.run(benchmark, names, count, atoms, arguments.cutoff)
    print(json.dumps(results, indent=2) if arguments.json else ranks.render(results))
    return int(any(found["status"] != "ok" for found in results["problems"].values()))
