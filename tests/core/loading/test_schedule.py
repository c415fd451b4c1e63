import numpy as np
from hypothesis import assume, given
from hypothesis import strategies as st

from datamodules.core.context import Context
from datamodules.core.loading.schedule import LAZY_FROM, START, Cursor, Position, Schedule
from datamodules.core.loading.shuffle import LazyShuffle

counts, sizes, worlds = st.integers(1, 90), st.integers(1, 6), st.integers(1, 4)


def steps(schedule, position=START):
    return [rows.tolist() for task in schedule.batches(position, 3) for rows in task]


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


@given(st.integers(1, 3000), st.integers(0, 99), st.integers(0, 50))
def test_a_lazy_shuffle_is_a_permutation_however_it_is_sliced(count, seed, cut):
    whole, rest = (LazyShuffle(2 * np.arange(count), np.random.default_rng(seed), skip) for skip in (0, cut))
    assert sorted(whole[:]) == [*range(0, 2 * count, 2)]
    assert [*whole[:cut], *rest[:]] == whole[:].tolist()


def test_a_large_epoch_is_well_mixed_pinned_and_resumable():
    schedule = training(LAZY_FROM + 7, 1024)
    first, second = (schedule.order(Position(epoch))[:] for epoch in (0, 1))
    assert np.abs(np.corrcoef([first[1:], first[:-1], second[1:], np.arange(len(first) - 1)]) - np.eye(4)).max() < 0.005
    games = [len(set(batch)) for batch in (first[:102_400] // 1024).reshape(100, -1).tolist()]
    assert abs(np.mean(games) - 1024 * (1 - np.exp(-1))) < 5  # what independent draws would give
    assert (
        next(schedule.batches(Position(1, ((5, 10),))))[0][:3].tolist()
        == second[10:13].tolist()
        == [357288, 913763, 547344]
    )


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
