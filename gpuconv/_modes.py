"""e3nn's connection modes: how the channels of a path's inputs reach those of its output."""

from __future__ import annotations

from typing import NamedTuple

MODES = ("uvw", "uvu", "uvv", "uuw", "uuu", "uvuv", "uvu<v", "u<vw")

UNROLLED = 4
"""Up to this multiplicity of the second input, "uvu" and "uvw" have code for each of its channels."""


class Connection(NamedTuple):
    """A mode with its multiplicities: of the first input, of the second, and of the output."""

    mode: str
    u: int
    v: int
    w: int

    @property
    def pairs(self) -> int:
        """The pairs (u, v) that meet."""
        return self.u if "uu" in self.mode else self.u * (self.u - 1) // 2 if "<" in self.mode else self.u * self.v

    @property
    def weights(self) -> int:
        return self.pairs * self.w if self.mode.endswith("w") else self.pairs

    @property
    def inflow(self) -> int:
        """The products that are summed into each output."""
        return self.pairs if self.mode.endswith("w") else {"uvu": self.v, "uvv": self.u}.get(self.mode, 1)

    @property
    def unrolled(self) -> bool:
        return self.mode in ("uvu", "uvw") and self.v <= UNROLLED

    @property
    def copies(self) -> int:
        """Of the path's code."""
        return self.v if self.unrolled else 1

    @property
    def paired(self) -> bool:
        """Whether the kernel has a channel for each pair."""
        return self.mode in ("uvuv", "uvu<v", "u<vw") or (self.mode == "uvw" and not self.unrolled)

    def problem(self, weighted: bool) -> str | None:
        """What was expected, if these do not go together."""
        if ("uu" in self.mode or "<" in self.mode) and self.u != self.v:
            return "inputs of equal multiplicity"
        if self.mode in ("uvw", "u<vw") and not weighted:
            return "has_weight to be True"
        kept = {"uvu": self.u, "uvv": self.v, "uuw": self.w if weighted else 1, "uvw": self.w, "u<vw": self.w}
        right = kept.get(self.mode, self.pairs)
        return None if self.w == right else f"multiplicity {right}"
