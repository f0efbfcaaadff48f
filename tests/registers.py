"""Whether a compiled CUDA kernel keeps to a budget of registers."""

import re

REGISTERS_OF_A_MULTIPROCESSOR = 65536


def fits(kernel, registers):
    """Whether its launch bound gives a thread at most `registers`, and it needs no local memory under that bound.

    The count of registers alone proves nothing: ptxas meets any bound, by spilling.
    """
    threads, blocks = map(int, re.search(r"__launch_bounds__\((\d+), (\d+)\)", kernel.source).groups())
    bound = REGISTERS_OF_A_MULTIPROCESSOR // (threads * blocks)
    return 0 < kernel.registers <= bound <= registers and kernel.spill_bytes == kernel.stack_bytes == 0
