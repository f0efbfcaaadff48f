"""The command line: `gpuconv bench`, `gpuconv explain`, `gpuconv check` and `gpuconv tune`."""

from __future__ import annotations

import argparse
import json
import os
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path

from .. import __version__
from .._arguments import choice, integer
from .._bench import models, problems, ranks, structures
from .._bench.case import Case
from .._bench.peers import ADAPTERS, PEERS
from .._bench.potentials import POTENTIALS
from .._bench.run import Settings, run
from .._bench.studies import STUDIES
from .._bench.table import render
from .._bench.worker import OWN
from .._inspect.explain import explain
from .._options import Options
from .._product.tensor_product import TensorProduct
from ..interop import named_device
from ..kernels.targets import tuned
from .check import check
from .tune import Search

_DEFAULT_PROBLEM = "mace-large"
_DEFAULT_ATOMS = 216
_CUDA_ATOMS = 4096
_CUTOFF = 6.0
_FINE = ("ok", "not installed")


def main(argv: Sequence[str] | None = None) -> int:
    """Returns 0, or 1 if a result was wrong or missing, or 2 for bad input."""
    arguments = _parser().parse_args(argv)
    try:
        return int(arguments.command(arguments))
    except (ValueError, TypeError, RuntimeError, MemoryError) as error:
        print(f"gpuconv: {error}", file=sys.stderr)
        return 2
    except BrokenPipeError:  # The reader has seen enough. Python would complain again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except OSError as error:
        print(f"gpuconv: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="gpuconv", description="Fused convolutions for equivariant graph networks.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="{bench,explain,check,tune}")
    names = ", ".join(problems.table())

    bench = commands.add_parser("bench", help="time a convolution beside its floor and the installed peers")
    bench.set_defaults(command=_bench)
    add = bench.add_argument
    add("structure", nargs="?", type=Path, metavar="STRUCTURE", help="a file that ASE reads (default: rattled silicon)")
    add(
        "--problem",
        action="append",
        metavar="NAME",
        help=f"{names} or all; may be repeated (default: {_DEFAULT_PROBLEM})",
    )
    add("--device", choices=("cpu", "cuda"), default="cpu")
    add("--atoms", type=int, help=f"atoms of silicon, a multiple of 8 (default: {_DEFAULT_ATOMS})")
    add("--cutoff", type=float, default=_CUTOFF, help="in angstroms (default: 6)")
    add("--threads", type=int, default=1, help="CPU threads for every contender (default: 1)")
    add("--peers", default="all", metavar="LIST", help=f"all (default), none, or some of {','.join(PEERS)}")
    add("--scaling", action="store_true", help="also run ten times as much silicon")
    add("--frameworks", action="store_true", help="also call gpuconv from torch and jax, and time a force-loss step")
    add("--study", action="append", metavar="NAME", help=f"{', '.join(STUDIES)}: run it in place of the contenders")
    add("--model", action="append", metavar="NAME", help=f"time a whole potential: {', '.join(POTENTIALS)}")
    add("--no-stock", action="store_true", help="with --model, leave out the plain model, which needs much memory")
    add("--ranks", type=int, metavar="N", help=f"compare N processes with one (default atoms: {ranks.DEFAULT_ATOMS})")
    add("--seconds", type=float, default=4.0, help="time spent timing each contender (default: 4)")
    add("--timeout", type=float, default=900.0, help="seconds after which a contender is stopped (default: 900)")
    add("--json", action="store_true", help="print the results as JSON")

    report = commands.add_parser("explain", help="report the kernels and memory of a convolution; needs no GPU")
    report.set_defaults(command=_explain)
    add = report.add_argument
    product = report.add_mutually_exclusive_group()
    product.add_argument("--problem", default=_DEFAULT_PROBLEM, metavar="NAME", help=f"{names} (default: %(default)s)")
    product.add_argument(
        "--channelwise", nargs="+", metavar="IRREPS", help="irreps_in1, irreps_in2 and optionally keep"
    )
    add("--nodes", type=int, default=_DEFAULT_ATOMS, help="default: %(default)s")
    add("--edges", type=int, help="default: 45 for each node")
    add("--target", default="cpu", help="cpu (default), or a CUDA architecture such as sm_90")
    add("--derivative", type=int, default=0, help="0 for conv (default), 1 for conv_vjp, 2 for its backward pass")
    add("--wrt", default="xyw", help="the gradients wanted (default: xyw)")
    add("--workspace-limit", type=int, default=Options().workspace_limit, metavar="BYTES", help="default: %(default)s")
    add("--source", action="store_true", help="also print the kernels")
    for command in (bench, report):
        command.add_argument("--dtype", choices=("float32", "float64"), default="float32")

    test = commands.add_parser("check", help="test a device against a plain reference")
    test.set_defaults(command=_check)
    test.add_argument("--device", choices=("cpu", "cuda"), help="default: the CPU, and the GPU if there is one")

    tune = commands.add_parser("tune", help="time other schedules on this device, and store the fastest for its model")
    tune.set_defaults(command=_tune)
    add = tune.add_argument
    add("--device", choices=("cpu", "cuda"), default="cpu", help="default: %(default)s")
    add("--problem", default=_DEFAULT_PROBLEM, metavar="NAME", help=f"{names} (default: %(default)s)")
    add("--atoms", type=int, help=f"atoms of silicon (default: {_DEFAULT_ATOMS}, or {_CUDA_ATOMS} on cuda)")
    add("--seconds", type=float, default=2.0, help="time spent timing each schedule (default: 2)")
    add("--reset", action="store_true", help="remove the device's stored tuning, and time nothing")
    return parser


def _bench(arguments: argparse.Namespace) -> int:
    names = arguments.problem or [_DEFAULT_PROBLEM]
    names = list(dict.fromkeys(n for name in names for n in (problems.table() if name == "all" else [name])))
    for name in names:
        problems.problem(name)
    listed = {"all": list(PEERS), "none": []}.get(arguments.peers, arguments.peers.split(","))
    peers = [choice("--peers", name.strip(), list(PEERS)) for name in dict.fromkeys(listed)]
    studies = [choice("--study", name, list(STUDIES)) for name in dict.fromkeys(arguments.study or ())]
    Options(threads=arguments.threads)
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
        atoms = _DEFAULT_ATOMS if arguments.atoms is None else arguments.atoms
        neighbours = structures.silicon(atoms, arguments.cutoff)
        larger = structures.silicon(10 * atoms, arguments.cutoff) if arguments.scaling else None
    elif arguments.atoms is not None or arguments.scaling:
        raise ValueError(f"STRUCTURE is {str(arguments.structure)!r}; expected none with --atoms or --scaling")
    else:
        neighbours = structures.read(arguments.structure, arguments.cutoff)
    if not len(neighbours.senders):
        raise ValueError(f"{neighbours.name} has no edges within --cutoff {arguments.cutoff:g}; expected some to time")
    settings = Settings(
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
    results = run(settings, neighbours, larger)
    print(json.dumps(results, indent=2) if arguments.json else render(results))
    own = (OWN, *ADAPTERS, *STUDIES)
    tables = [found.get("studies") or found["contenders"] for found in results["problems"].values()]
    return int(any(one["status"] not in _FINE for table in tables for name, one in table.items() if name in own))


def _bench_models(arguments: argparse.Namespace) -> int:
    if not arguments.model:
        raise ValueError("--no-stock is given alone; expected it with --model")
    defaults = vars(_parser().parse_args(["bench"]))
    used = {"model", "no_stock", "atoms", "device", "threads", "seconds", "timeout", "json"}
    for name in sorted(defaults.keys() - used):
        if (value := getattr(arguments, name)) != defaults[name]:
            option = "STRUCTURE" if name == "structure" else f"--{name}"
            raise ValueError(f"{option} is {value}; expected none with --model, which runs float32 silicon")
    atoms = _DEFAULT_ATOMS if arguments.atoms is None else arguments.atoms
    settings = models.Settings(atoms, arguments.device, arguments.threads, arguments.seconds, arguments.timeout)
    results = models.run(arguments.model, settings, stock=not arguments.no_stock)
    print(json.dumps(results, indent=2) if arguments.json else models.render(results))
    return int(not models.passed(results))


def _bench_ranks(arguments: argparse.Namespace, names: Sequence[str]) -> int:
    count = integer("--ranks", arguments.ranks, 2, ranks.MOST_RANKS)
    others = ("structure", "scaling", "frameworks", "study", "model", "no_stock")
    if arguments.device != "cpu" or any(getattr(arguments, name) for name in others):
        raise ValueError(
            "--ranks is given; expected no STRUCTURE, --scaling, --frameworks, --study, --model or --device cuda"
        )
    task = ranks.Task(names[0], arguments.dtype, arguments.threads, arguments.seconds, arguments.timeout)
    atoms = ranks.DEFAULT_ATOMS if arguments.atoms is None else arguments.atoms
    results = ranks.run(task, names, count, atoms, arguments.cutoff)
    print(json.dumps(results, indent=2) if arguments.json else ranks.render(results))
    return int(any(found["status"] != "ok" for found in results["problems"].values()))


def _explain(arguments: argparse.Namespace) -> int:
    if arguments.channelwise and len(arguments.channelwise) not in (2, 3):
        raise ValueError(
            f"--channelwise is {arguments.channelwise}; expected irreps_in1, irreps_in2 and optionally keep"
        )
    report = explain(
        TensorProduct.channelwise(*arguments.channelwise)
        if arguments.channelwise
        else problems.problem(arguments.problem),
        num_nodes=arguments.nodes,
        num_edges=45 * arguments.nodes if arguments.edges is None else arguments.edges,
        dtype=arguments.dtype,
        target=arguments.target,
        derivative=arguments.derivative,
        wrt=arguments.wrt,
        options=Options(workspace_limit=arguments.workspace_limit),
    )
    print(report, *(kernel.source for kernel in report.kernels if arguments.source), sep="\n\n")
    return 0


def _check(arguments: argparse.Namespace) -> int:
    passed = True
    for name in [arguments.device] if arguments.device else ["cpu", "cuda"]:
        try:
            device = named_device(name)
        except RuntimeError as error:
            if arguments.device:
                raise
            print(f"{name}: not tested. {error}")
            continue
        print(f"{name}: {device.name}", *tuned.in_force(tuned.model_of(device.runtime)).notes, sep="\n  ")
        for outcome in check(device):
            print(f"  {outcome}", flush=True)
            passed &= outcome.passed
    return int(not passed)


def _tune(arguments: argparse.Namespace) -> int:
    problems.problem(arguments.problem)
    if not 0 <= arguments.seconds <= 1e6:
        raise ValueError(f"--seconds is {arguments.seconds}; expected from 0 to 1e6")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", tuned.TuningWarning)  # It would advise this very command.
        device = named_device(arguments.device)
    model = tuned.model_of(device.runtime)
    if arguments.reset:
        print(f"Removed {model.path}." if tuned.remove(model) else f"No tuning is stored for {model.name}.")
        for path in tuned.files():
            print(f"Kept {path}, which is for another device.")
        return 0
    atoms = {"cpu": _DEFAULT_ATOMS, "cuda": _CUDA_ATOMS}[model.kind] if arguments.atoms is None else arguments.atoms
    case = Case(arguments.problem, structures.silicon(atoms, _CUTOFF), "float32")
    tuned.check_writable(model)
    print(f"{model.name}: forward + backward of {case.problem} on {atoms:,} atoms, against the best so far", flush=True)
    search, verdicts = Search(device, case, arguments.seconds), set()
    for trial in search.trials(tuned.CANDIDATES[model.kind]):
        print(f"  {trial}", flush=True)
        verdicts.add(trial.verdict)
    final = search.confirm() if search.best else None
    if final:
        print(f"The best against the defaults, after the whole of `gpuconv check`:\n  {final}")
        verdicts.add(final.verdict)
    if final and final.verdict == "faster":
        tuned.store(model, final.changes)
        print(f"Stored in {model.path}. Processes that start from now on use it, which may change rounding.")
    elif verdicts & {"wrong", "failed"}:
        print("Nothing is stored or removed.")
    else:
        print("None is clearly faster than the defaults." + " The earlier tuning is removed." * tuned.remove(model))
    return int("wrong" in verdicts or verdicts == {"failed"})
