"""Views and overlaps, against NumPy's own answers."""

import numpy as np

from gpuconv.interop import named_device


def test_no_overlap_is_missed_and_column_slices_are_told_apart():
    cpu, random, whole = named_device("cpu"), np.random.default_rng(0), np.zeros((6, 12))

    def piece(step):
        rows, columns = (slice(*sorted(random.choice(n + 1, 2, replace=False))) for n in whole.shape)
        return whole[rows, columns][::step]

    for _ in range(2000):
        first, second, reversed_ = piece(1), piece(1), piece(-2)
        assert cpu.overlap(first, reversed_) >= np.shares_memory(first, reversed_)
        assert cpu.overlap(first, second) == np.shares_memory(first, second)


def test_rows_of_a_wider_array_are_not_copied(device):
    array = device.from_host(np.zeros((4, 10), np.float32))
    view = device.view(array[1:, 2:7])
    assert (view.address, view.stride) == (device.address(array) + 4 * 12, 10)
