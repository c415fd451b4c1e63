import numpy as np
from hypothesis import assume, given
from hypothesis import strategies as st

from datamodules.core.context import Context
from datamodules.core.loading.loader import Loader
from datamodules.core.loading.orders import LAZY_FROM, Bucketed, Shuffled, Weighted
from datamodules.core.loading.position import START, Cursor, Position
from datamodules.core.loading.schedule import Schedule
from datamodules.core.loading.shuffle import LazyShuffle

counts, sizes, worlds = st.integers(1, 90), st.integers(1, 6), st.integers(1, 4)


def steps(schedule, position=START):
    return [x.tolist() for task in schedule.tasks(position, 3) for x in np.split(task.rows, np.cumsum(task.sizes)[:-1])]


def training(count, size, rank=0, world=1, bucket=False):
    order = Bucketed(np.arange(count) * 7 % 5) if bucket else Shuffled()
    return Schedule(np.arange(count), size, order, rank=rank, world=world, training=True)


@given(counts, sizes, worlds, st.booleans())
def test_ranks_take_equal_steps_with_no_row_twice_and_no_empty_batch(count, size, world, bucket):
    assume(count >= world)
    shares = [steps(training(count, size, rank, world, bucket)) for rank in range(world)]
    rows = [row for share in shares for batch in share for row in batch]
    assert len({len(share) for share in shares}) == 1
    assert all(0 < len(batch) <= size for share in shares for batch in share)
    assert len(set(rows)) == len(rows) == (count if size > 1 else count - count % world)


@given(counts, sizes, worlds)
def test_evaluation_gives_each_row_once_and_each_rank_as_many_steps(count, size, world):
    shares = [steps(Schedule(np.arange(count), size, rank=rank, world=world)) for rank in range(world)]
    assert sorted(row for share in shares for batch in share for row in batch) == list(range(count))
    assert {len(share) for share in shares} == {-(-count // (size * world))}
    assert all(len(batch) <= size for share in shares for batch in share)
    assert count < world or size == 1 or all(batch for share in shares for batch in share)
    last = Schedule(np.arange(count), size, rank=world - 1, world=world)
    assert [last.rows_at(step).tolist() for step in range(last.steps())] == shares[-1]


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
            cursor = Cursor(position)
            progress, batches = cursor.next_epoch(Loader(None, schedule, None)), steps(schedule, position)[:taken]
            rows += [row for batch in batches for row in batch]
            progress.delivered = len(batches)
            position = cursor.position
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
    first, second = (schedule.arranged(Position(epoch))[:] for epoch in (0, 1))
    assert np.abs(np.corrcoef([first[1:], first[:-1], second[1:], np.arange(len(first) - 1)]) - np.eye(4)).max() < 0.005
    games = [len(set(batch)) for batch in (first[:102_400] // 1024).reshape(100, -1).tolist()]
    assert abs(np.mean(games) - 1024 * (1 - np.exp(-1))) < 5  # what independent draws would give
    assert (
        next(schedule.tasks(Position(1, ((5, 10),)))).rows[:3].tolist()
        == second[10:13].tolist()
        == [357288, 913763, 547344]
    )


@given(
    st.lists(st.floats(0, 9).map(lambda x: round(x, 1)), min_size=4, max_size=40).filter(any), sizes, st.integers(0, 9)
)
def test_weighted_rows_come_as_often_as_they_are_due_with_draws_that_no_rank_count_changes(weights, size, epoch):
    def draws(rank, world):
        order = Weighted(np.array(weights), Shuffled())
        schedule = Schedule(np.arange(len(weights)), 2 * size // world, order, rank=rank, world=world)
        return {
            (draw, row) for x in schedule.tasks(Position(epoch), 2) for draw, row in zip(x.draws, x.rows, strict=True)
        }

    counts = np.bincount([row for _, row in draws(0, 1)], minlength=len(weights))
    assert counts.sum() == len(weights)
    assert (np.abs(counts - np.array(weights) / sum(weights) * len(weights)) < 1).all()
    assert draws(0, 2) | draws(1, 2) == draws(0, 1)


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
