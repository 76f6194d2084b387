import asyncio

from hypothesis import given
from hypothesis import strategies as st

from orchestrator.clicks.paramserver.clock import Clock, EpochPlan


async def idle(turns):
    for _ in range(turns):
        await asyncio.sleep(0)


@given(st.integers(1, 20), st.integers(1, 4), st.integers(0, 3), st.randoms(use_true_random=False))
def test_no_schedule_breaks_the_bound_or_stalls(batches, workers, staleness, rng):
    plan, applied, seen = EpochPlan(1, batches, workers, staleness), [], {}

    async def push(clock, rank, step):
        await idle(rng.randrange(30))
        async with clock.push(rank, step):
            applied.append(step * workers + rank)

    async def work(clock, rank):
        async with asyncio.TaskGroup() as pushes:
            for step in range(plan.steps(rank)):
                await idle(rng.randrange(1 + 10 * rank))
                await clock.pull(step)
                seen[step * workers + rank] = set(applied)
                pushes.create_task(push(clock, rank, step))

    async def epoch():
        clock = Clock(plan)
        everyone = [work(clock, rank) for rank in range(workers)]
        await asyncio.wait_for(asyncio.gather(clock.reach(batches + 5), *everyone), 60)

    asyncio.run(epoch())
    assert sorted(applied) == list(range(batches))
    for batch, pushes in seen.items():
        due = set(range((batch // workers - staleness) * workers))
        assert due <= pushes if staleness else due == pushes
    assert staleness or applied == sorted(applied)


def test_an_idle_worker_does_not_hold_back_the_refresh():
    async def epoch():
        clock = Clock(EpochPlan(1, batches=20, workers=2, staleness=5))
        refresh, too_far = asyncio.create_task(clock.reach(3)), asyncio.create_task(clock.pull(6))
        answered = []
        for step in range(4):
            async with clock.push(0, step):
                pass
            await idle(3)
            answered.append(refresh.done())
        assert answered == [False, False, True, True]
        assert not too_far.done()

    asyncio.run(epoch())
