from collections import defaultdict

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from datamodules.core.loading.blocks import Blocks
from datamodules.core.source import offsets_of

LENGTHS = st.lists(st.integers(1, 40), min_size=1, max_size=12)


@given(LENGTHS, st.integers(1, 9), st.integers(1, 8), st.integers(0, 99))
def test_every_row_comes_once_and_a_block_in_consecutive_batches(lengths, length, size, seed):
    starts = offsets_of(lengths)
    order = Blocks(starts, length).arrange(np.arange(starts[-1]), np.random.default_rng(seed), [(size, 0)])
    assert sorted(order) == list(range(starts[-1]))
    steps = defaultdict(list)
    for place, row in enumerate(order):
        start = starts[starts <= row].max()
        steps[start, (row - start) // length].append(place // size)
    assert max(map(np.ptp, steps.values())) <= length


@given(LENGTHS, st.integers(1, 9), st.integers(1, 8), st.integers(1, 8), st.integers(0, 60))
def test_a_resume_with_another_batch_size_gives_the_rest(lengths, length, size, later_size, done):
    blocks, rows = Blocks(offsets_of(lengths), length), np.arange(sum(lengths))[::2]
    before = blocks.arrange(rows, np.random.default_rng(0), [(size, 0)])[:done]
    after = blocks.arrange(rows, np.random.default_rng(0), [(size, done), (later_size, 0)])
    assert sorted([*before, *after]) == rows.tolist()


def test_a_batch_holds_many_episodes_and_a_rank_whole_blocks():
    order = Blocks(np.arange(0, 6401, 64), 8).arrange(np.arange(6400), np.random.default_rng(0), [(16, 0)])
    batches = order.reshape(-1, 16)
    assert min(len(set(batch // 64)) for batch in batches) >= 12
    assert not set(batches[:, 0::2].ravel() // 8) & set(batches[:, 1::2].ravel() // 8)


def test_a_repeated_row_comes_in_separate_copies_of_its_block():
    rows = np.repeat(np.arange(64), np.where(np.arange(64) < 32, 3, 1))
    order = Blocks(np.array([0, 64]), 8).arrange(rows, np.random.default_rng(0), [(1, 0)])
    assert sorted(order) == rows.tolist()
    assert (np.diff(order.reshape(-1, 8)) == 1).all()
