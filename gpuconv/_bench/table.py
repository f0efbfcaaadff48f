"""Prints the benchmark's results for people."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from .worker import OWN

_PASSES = {"forward": "forward", "both": "forward + backward"}


def render(results: dict[str, Any]) -> str:
    structure = results["structure"]
    threads = f", {results['threads']} thread{'s' * (results['threads'] > 1)}" if results["device"] == "cpu" else ""
    axes = [axis for axis, periodic in zip("abc", structure["periodic"], strict=True) if periodic]
    periodic = {0: "not periodic", 3: "periodic"}.get(len(axes), f"periodic along {' and '.join(axes)} only")
    lines = [
        f"{structure['name']}: {structure['atoms']:,} atoms, {periodic}, {structure['edges']:,} edges within "
        f"{structure['cutoff']:g} angstroms; {results['device']}, {results['dtype']}{threads}",
        *results["tuning"],
    ]
    for problem, found in results["problems"].items():
        lines += _studies(problem, found["studies"]) if "studies" in found else ["", *_problem(problem, found)]
    return "\n".join(lines)


def _problem(problem: str, found: dict[str, Any]) -> Iterator[str]:
    yield f"{problem:<33}{'forward':>11}{'/ floor':>9}{'+ backward':>13}{'/ floor':>9}{'peak memory':>13}{'error':>9}"
    for name, result in found["contenders"].items():
        if result["status"] == "wrong":
            yield f"  {name:<31}WRONG RESULT: error {result['error']:.1e}"
        elif result["status"] != "ok":
            yield f"  {name:<31}{result['status']}" + (f": {result['reason']}" if "reason" in result else "")
        else:
            ratios = [_times(result.get("over_floor", {}).get(kind)) for kind in _PASSES]
            memory = "?" if result["peak_bytes"] is None else f"{result['peak_bytes'] / 1e6:,.0f} MB"
            yield (
                f"  {name:<31}{_ms(result['forward']):>11}{ratios[0]:>9}{_ms(result['both']):>13}{ratios[1]:>9}"
                f"{memory:>13}{result['error']:>9.1e}"
            )
    if "floor" in found:
        yield f"  {'floor':<31}{_ms(found['floor']['forward']):>11}{_ms(found['floor']['both']):>22}"
        yield from (f"  {line}" for line in _details(found["contenders"][OWN], found["speedup"]))
    yield from (f"  {line}" for name, result in found["contenders"].items() for line in _framework(name, result))


def _framework(name: str, result: dict[str, Any]) -> Iterator[str]:
    if result.get("all_cores"):
        yield f"{name}: ran on every core, as this system cannot hold a process to some"
    if result["status"] == "ok" and "plain_arrays" in result:
        ratio = _times(result["both"] / result["plain_arrays"])
        yield f"{name}: forward + backward takes {ratio} the time of plain arrays"
    if (step := result.get("step")) and step["status"] != "ok":
        yield f"{name}: force-loss step {step['status']}: {step.get('reason', step.get('error'))}"
    elif step:
        memory = "" if step["peak_bytes"] is None else f", {step['peak_bytes'] / 1e6:,.0f} MB"
        speed = f", {_times(step['speedup'])} the speed of the fastest peer" if "speedup" in step else ""
        yield f"{name}: force-loss step {_ms(step['seconds'])}{memory}{speed}"


def _studies(problem: str, studies: dict[str, Any]) -> Iterator[str]:
    for name, study in studies.items():
        yield ""
        if study["status"] != "ok":
            yield f"{problem}, {name}: {study['status']}: {study['reason']}"
            continue
        columns = dict.fromkeys(column for row in study["rows"].values() if not isinstance(row, str) for column in row)
        yield f"{f'{problem}, {name}':<32}" + "".join(f"{column:>18}" for column in columns)
        for label, row in study["rows"].items():
            if isinstance(row, str):
                yield f"  {label:<30}{row}"
                continue
            values = map(row.get, columns)
            cells = ("" if value is None else f"{value:,.0f}" if value >= 100 else f"{value:.3g}" for value in values)
            yield (f"  {label:<30}" + "".join(f"{cell:>18}" for cell in cells)).rstrip()


def _details(ours: dict[str, Any], speedups: dict[str, Any]) -> Iterator[str]:
    for kind, speedup in speedups.items():
        yield f"{_PASSES[kind]}: {_times(speedup['ratio'])} the speed of the fastest peer, {speedup['peer']}"
    yield f"backward alone: {_ms(ours['backward'])}, {_times(ours['over_floor']['backward'])} the floor"
    if threading := ours.get("threading"):
        for prefix, note in (("", ""), ("hub ", ", a quarter of the edges on one node")):
            forward, backward = _times(threading[f"{prefix}forward"]), _times(threading[f"{prefix}backward"])
            yield f"{threading['threads']} threads{note}: forward {forward}, backward {backward} as fast"
    if ours["extra_over_w"] is not None:
        yield f"memory beyond inputs and outputs: {ours['extra_over_w']:.0%} of w"
    if scaling := ours.get("scaling"):
        yield f"{scaling['atoms']:,} atoms: {_times(scaling['time'])} the time, {_times(scaling['memory'])} the memory"
    first = ours["first_call"]
    yield f"first calls: forward {first['forward']:.2f} s, backward {first['backward']:.2f} s"
    yield f"first result of a second process: {ours['second_process']:.2f} s"
    tiny = ours["tiny_call"]
    yield f"warm calls on four edges: forward {1e6 * tiny['forward']:.0f} us, backward {1e6 * tiny['backward']:.0f} us"
    yield f"building the Graph: {_ms(ours['graph'])}"
    yield f"device: {ours['device']}"


def _ms(seconds: float) -> str:
    return f"{1e3 * seconds:,.{2 if seconds < 0.01 else 1}f} ms"


def _times(ratio: float | None) -> str:
    return "?" if ratio is None else f"{ratio:.{2 if ratio < 10 else 1}f}x"
