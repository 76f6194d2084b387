"""Which of this machine's cards a job gets, beside other programs and the sweep's other trials."""

import math
import os
import statistics
import tempfile
import threading
import time
from collections import deque
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path

from orchestrator.launch.resources import Allocation
from orchestrator.nvml import CardUse, use_of
from orchestrator.run.events import Job
from orchestrator.run.share_clock import ShareClock
from orchestrator.store.runs import RunFolder

_SAMPLE_SECONDS = 0.5
# A trial that keeps the card at work with the same memory for so long has shown its size.
_STEADY_SECONDS = 3
# The next trial may be larger than those so far.
_HEADROOM = 1.5
# Processes take turns on a card, so once it is this busy, more of them only wait.
_BUSY_ENOUGH = 0.9
# How much more of a card must be free before a trial that did not fit is tried again.
_GAIN = 0.05
# A worker has given back its trial's memory after so long, and then keeps at most so much.
_SETTLING_SECONDS, _CONTEXT_BYTES = 2, 1 << 30


@dataclass(eq=False)
class _Tenant:
    job: Job
    is_warm: bool = False
    peak: float = 0
    had_company: bool = False
    # The least room that other programs have left it, if there were any.
    least_room: float = math.inf
    # Its part of the card's busy time, summed over the samples of its whole life.
    load: float = 0
    samples: int = 0


@dataclass(eq=False)
class _Card:
    name: str
    use: CardUse
    # The bytes that other programs hold.
    others: int
    clock: ShareClock
    tenants: list[_Tenant] = field(default_factory=list)
    # How many workers may have kept a context after their trial.
    workers: int = 0
    idle_since: float = 0
    # Nobody joins until it has been idle, which will show whose its memory is.
    is_in_doubt: bool = False
    # The runs that have caused a doubt, which then showed no other program.
    doubted: set[RunFolder] = field(default_factory=set)
    steady_since: float = 0
    # How busy one trial has lately kept it.
    loads: deque[float] = field(default_factory=lambda: deque(maxlen=20))
    is_full: bool = False

    @property
    def ours(self) -> int:
        return self.use.used - self.others


class SharedCards(ExitStack):
    """While it is entered, it watches the cards."""

    def __init__(self, uses: dict[str, CardUse], allocation: Allocation, ends_clean: bool) -> None:
        """`ends_clean` says that nothing of a trial stays on its card."""
        super().__init__()
        self._allocation, self._ends_clean = allocation, ends_clean
        clocks = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="cards-")))
        self._cards = [
            _Card(name, use, use.used, ShareClock(clocks / str(index)))
            for index, (name, use) in enumerate(uses.items())
        ]
        self._sizes: deque[float] = deque(maxlen=8)
        # Of ended trials. One that spends much of its life starting leaves more time to others.
        self._loads: deque[float] = deque(maxlen=8)
        # The room that a run needs at least, since it has run out of memory in less.
        self._needed: dict[RunFolder, float] = {}
        self._ids_match = False
        self._notices: list[str] = []
        self._lock, self._over = threading.RLock(), threading.Event()
        self._sample()
        self.callback(self._over.set)
        threading.Thread(target=self._watch, name="cards", daemon=True).start()

    @property
    def usable(self) -> int:
        return sum(bool(card.tenants) or not card.is_full for card in self._cards)

    @property
    def kept_by_workers(self) -> list[str]:
        """The cards' names, if a worker that has trained on one cannot move to another."""
        return [] if self._ends_clean else [card.name for card in self._cards]

    def has_room(self, job: Job | None = None, on: tuple[str, ...] = ()) -> bool:
        """Without `job`, for an ordinary one, so that the plan is asked as late as possible."""
        with self._lock:
            return bool(self._choose(job or Job(()), on))

    def place(self, job: Job, on: tuple[str, ...]) -> Job | None:
        """`on` is the card of a worker that already has lanes, and minds their number itself."""
        with self._lock:
            if not (cards := self._choose(job, on)):
                return None
            tenant = _Tenant(self._placed(job, cards))
            for card in cards:
                card.tenants.append(tenant)
                card.steady_since = time.monotonic()
                if not self._ends_clean:
                    processes = 1 if self._allocation.lanes else len(card.tenants)
                    card.workers = max(card.workers, processes)
                card.clock.set_company(len(card.tenants))
                for each in card.tenants:
                    each.had_company |= len(card.tenants) > 1 and not self._allocation.lanes
                self._note_room(card)
            return tenant.job

    def _placed(self, job: Job, cards: list[_Card]) -> Job:
        is_packed = self._allocation.sharing > 1 or self._allocation.gpus < 1
        is_shared = any(card.use.is_shared(card.others) for card in cards)
        return replace(
            job,
            cards=tuple(card.name for card in cards),
            others=sum(card.others for card in cards),
            clock=cards[0].clock if self._allocation.sharing > 1 else None,
            is_sparing=is_shared or (is_packed and job.most_lanes != 1),
        )

    def warm(self, run: RunFolder) -> None:
        """It has reported, and so has taken the memory that it needs."""
        with self._lock:
            for tenant in (tenant for card in self._cards for tenant in card.tenants):
                if not tenant.is_warm and tenant.job.runs[0].folder == run:
                    tenant.is_warm = True
                    self._sample()

    def release(self, job: Job) -> None:
        with self._lock:
            for card in self._cards:
                if tenant := next((t for t in card.tenants if t.job is job), None):
                    card.tenants.remove(tenant)
                    card.clock.set_company(len(card.tenants))
                    card.idle_since = time.monotonic()
                    if tenant.is_warm:
                        self._sizes.append(tenant.peak)
                        self._loads.append(tenant.load / max(tenant.samples, 1))
            self._sample()

    def excuse(self, run: RunFolder, can_fragment: bool) -> Job | None:
        """For a run that is out of memory: its job anew, unless it had its cards to itself.

        `can_fragment` says that its library fits more into memory that it takes all at once.
        """
        with self._lock:
            for card in self._cards:
                for tenant in (t for t in card.tenants if t.job.runs[0].folder == run):
                    if tenant.had_company:
                        return replace(tenant.job, most_lanes=1)
                    self._sample(run)
                    if tenant.least_room < math.inf:
                        self._needed[run] = tenant.least_room + _GAIN * card.use.total
                        return tenant.job
                    if can_fragment and tenant.job.is_sparing:
                        return replace(tenant.job, most_lanes=1)
                    if card.workers and not (self._ids_match or run in card.doubted):
                        card.is_in_doubt = True
                        card.doubted.add(run)
                        return tenant.job
        return None

    def needs_others_to_leave(self, job: Job) -> bool:
        return job.runs[0].folder in self._needed

    def take_notices(self) -> list[str]:
        with self._lock:
            notices, self._notices = self._notices, []
        return notices

    def _choose(self, job: Job, on: tuple[str, ...]) -> list[_Card]:
        fitting = [
            card
            for card in self._cards
            if (not on or card.name in on) and self._fits(job, card, joins_lanes=bool(on))
        ]
        fitting.sort(key=lambda card: (len(card.tenants), card.others))
        count = math.ceil(self._allocation.gpus) * self._allocation.workers
        return fitting[:count] if len(fitting) >= count else []

    def _fits(self, job: Job, card: _Card, joins_lanes: bool) -> bool:
        use, count, gpus = card.use, len(card.tenants), self._allocation.gpus
        size = max([0, *self._sizes, *(t.peak for c in self._cards for t in c.tenants)])
        needed = max([0, *(self._needed.get(run.folder, 0) for run in job.runs)])
        if card.is_in_doubt:
            return False
        if not count:
            fits = use.has_room(card.others, needed)
            fits &= not use.is_shared(card.others) or size <= use.free + card.ours
            if not needed and (job.runs or not fits):
                self._note_fullness(card, not fits)
            return fits
        jobs = [job, *(tenant.job for tenant in card.tenants)]
        if needed or any(count >= (each.most_lanes or math.inf) for each in jobs):
            return False
        if joins_lanes:
            return use.has_room(card.others, card.ours + _HEADROOM * size)
        if use.is_exclusive:
            return False
        if gpus < 1:
            taken = (count + 1) * gpus
            return taken <= 1 + 1e-9 and use.has_room(card.others, taken * use.total)
        if count >= self._allocation.sharing or not card.loads:
            return False
        has_time = count * statistics.fmean(self._loads or card.loads) < _BUSY_ENOUGH
        taken = max(card.ours, count * size) + _HEADROOM * size
        return has_time and taken <= use.room_beside(card.others)

    def _note_fullness(self, card: _Card, is_full: bool) -> None:
        if is_full and not card.is_full:
            held = f"{card.others / 2**30:.1f} of its {card.use.total / 2**30:.1f} GiB"
            text = f"Waiting for room on GPU {card.name}: other programs hold {held}."
            self._notices.append(text)
        elif card.is_full and not is_full:
            self._notices.append(f"GPU {card.name} has room now.")
        card.is_full = is_full

    def _watch(self) -> None:
        while not self._over.wait(_SAMPLE_SECONDS):
            with self._lock:
                self._sample()

    def _sample(self, ended: RunFolder | None = None) -> None:
        for card in self._cards:
            if (use := use_of(card.name)) is None:
                card.is_in_doubt = False
                continue
            held, before = use.held_below(os.getpid()), card.ours
            self._ids_match |= held > 0
            card.use = use
            if self._ids_match:
                card.others, card.is_in_doubt = max(use.used - held, 0), False
            else:
                self._attribute(card, ended)
            if card.ours != before or not (card.ours and use.busy):
                card.steady_since = time.monotonic()
            if card.tenants:
                self._note_room(card)
                self._measure(card)

    def _attribute(self, card: _Card, ended: RunFolder | None) -> None:
        """Without process ids, as in a container, what comes beside a trial is taken for ours."""
        use = card.use
        card.others = before = min(card.others, use.used)
        if any(tenant.job.runs[0].folder != ended for tenant in card.tenants):
            return
        if card.workers:
            has_settled = time.monotonic() - card.idle_since > _SETTLING_SECONDS
            if card.tenants or not has_settled:
                return
        card.others = max(use.used - card.workers * _CONTEXT_BYTES, before)
        card.is_in_doubt = False
        if use.is_shared(card.others):
            card.doubted.clear()
        if card.others - before > _CONTEXT_BYTES:  # So the trials were smaller than they seemed.
            self._sizes.clear()
            card.loads.clear()
            for tenant in card.tenants:
                tenant.peak, tenant.is_warm = 0, False

    def _note_room(self, card: _Card) -> None:
        for tenant in card.tenants if card.use.is_shared(card.others) else ():
            tenant.least_room = min(tenant.least_room, card.use.room_beside(card.others))

    def _measure(self, card: _Card) -> None:
        # Beside another program, nothing rests on a guess.
        is_steady = time.monotonic() - card.steady_since > _STEADY_SECONDS
        is_steady &= not card.use.is_shared(card.others)
        for tenant in card.tenants:
            tenant.peak = max(tenant.peak, card.ours / len(card.tenants))
            tenant.is_warm |= is_steady
            tenant.load += (card.use.busy or 0) / len(card.tenants)
            tenant.samples += 1
        if all(tenant.is_warm for tenant in card.tenants):
            card.loads.append((card.use.busy or 0) / len(card.tenants))
