from itertools import pairwise

import numpy as np
from hypothesis import assume, given
from hypothesis import strategies as st

from datamodules.core.context import Context
from datamodules.core.schedule import Cursor, Position, Schedule

counts, sizes, worlds = st.integers(1, 90), st.integers(1, 6), st.integers(1, 4)


def steps(schedule, position=Position()):  # noqa: B008
    order = schedule.order(position)
    return [order[a + schedule.rank : b : schedule.world].tolist() for a, b in pairwise(schedule.edges(position))]


def training(count, size, rank=0, world=1, bucket=False):
    lengths = np.arange(count) * 7 % 5 if bucket else None
    return Schedule(np.arange(count), size, rank, world, training=True, lengths=lengths)


@given(counts, sizes, worlds, st.booleans())
def test_ranks_take_equal_steps_with_no_row_twice_and_no_empty_batch(count, size, world, bucket):
    assume(count >= world)
    shares = [steps(training(count, size, rank, world, bucket)) for rank in range(world)]
    rows = [row for share in shares for batch in share for row in batch]
    assert len({len(share) for share in shares}) == 1
    assert all(0 < len(batch) <= size for share in shares for batch in share)
    assert len(set(rows)) == len(rows) == (count if size > 1 else count - count % world)


@given(counts, sizes, worlds)
def test_evaluation_gives_each_row_once_and_each_rank_a_batch(count, size, world):
    shares = [steps(Schedule(np.arange(count), size, rank, world)) for rank in range(world)]
    assert sorted(row for share in shares for batch in share for row in batch) == list(range(count))
    assert all(shares)
    assert count < world or all(0 < len(batch) <= size for share in shares for batch in share)


@given(counts, sizes, worlds, st.booleans())
def test_global_batches_do_not_depend_on_the_number_of_ranks(count, size, world, bucket):
    assume(not 0 < count % (size * world) < world)
    shares = [steps(training(count, size, rank, world, bucket)) for rank in range(world)]
    joined = [sorted(row for batch in step for row in batch) for step in zip(*shares, strict=True)]
    assert joined == [sorted(batch) for batch in steps(training(count, size * world, bucket=bucket))]


@given(counts, st.lists(st.tuples(sizes, st.integers(0, 4)), max_size=5), st.booleans())
def test_no_row_is_repeated_or_skipped_however_often_the_batch_size_changes(count, legs, bucket):
    position, rows = Position(), []
    for size, taken in [*legs, (3, count)]:
        if position.epoch == 0:
            schedule = training(count, size, bucket=bucket)
            lap, batches = Cursor(position).begin(schedule), steps(schedule, position)[:taken]
            rows += [row for batch in batches for row in batch]
            lap.steps = len(batches)
            position = lap.position
    assert sorted(rows) == list(range(count))
    assert position == Position(1)


def test_the_order_is_pinned_so_that_a_stored_position_keeps_its_meaning():
    assert steps(training(10, 4), Position(2)) == [[8, 2, 1, 0], [5, 6, 7, 4], [3, 9]]
    assert steps(training(10, 2, bucket=True), Position(2)) == [[4, 9], [2, 7], [0, 5], [8, 3], [1, 6]]


def test_random_numbers_depend_on_seed_epoch_row_and_stream_alone():
    def draw(seed=0, epoch=0, rows=(5, 9), stream=""):
        return Context("train", epoch, seed, np.array(rows)).random_array(3, stream=stream)

    assert np.array_equal(draw()[1], draw(rows=[9])[0])
    assert len({x for other in (draw(), draw(1), draw(epoch=1), draw(stream="b")) for x in other.ravel()}) == 24


def test_random_numbers_are_uniform_and_uncorrelated():
    context = Context("train", 0, 0, np.arange(50_000))
    uniform, normal = context.random_array(2), context.normal()
    assert np.allclose(np.histogram(uniform, 10, (0, 1))[0], 10_000, rtol=0.04)
    assert np.abs(np.corrcoef([uniform[1:, 0], uniform[1:, 1], uniform[:-1, 0], normal[1:]]) - np.eye(4)).max() < 0.02
    assert abs(normal.std() - 1) < 0.02
