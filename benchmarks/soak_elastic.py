"""The soak's elastic slices: loans and recalls on one GPU, while the agent is killed and stopped."""

from __future__ import annotations

import contextlib
import random
import signal
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import psutil

import soak_checks as checks
from soak_tenants import Kind, Site, Tenant, Worker
from support import wait_for
from support.agent import Agent
from support.bench import application_bytes
from support.client import GIB, MIB, ClientError
from vgpu.registry.record import RECALLED
from vgpu.simulator.books import Queue

_HIP, _HSA, _LIGHT = Kind("hip"), Kind("hsa"), Kind()
_OLD_HSA, _OLD_LIGHT = Kind("hsa", is_old=True), Kind(is_old=True)
_CEILING_BYTES = 100 * GIB
_LAPSE_SECONDS = 5
# The agent bounds its mask changes, so a new loan may be some time in coming.
_LOAN_SECONDS = 15
_CHURN_BLOCKS = 16  # as in client.c


class Work:
    """Runs a kernel now, and then every 50 ms while `is_on` is set. It ends with the process."""

    def __init__(self, worker: Worker, is_on: threading.Event) -> None:
        self.error: Exception | None = None
        self._client, self._block, self._is_on = worker.client, worker.allocate(MIB), is_on
        self._run_kernel()
        threading.Thread(target=self._repeat, daemon=True).start()

    def _run_kernel(self) -> None:
        self._client.check("hsa_amd_memory_fill", self._block, 7, 1024)

    def _repeat(self) -> None:
        try:
            while self._is_on.wait():
                self._run_kernel()
                time.sleep(0.05)
        except (ClientError, OSError) as error:
            self.error = error


class ElasticSoak:
    """Two slices lend, two borrow, and one is fixed. A slice's first process works; its second allocates."""

    def __init__(self, site: Site, seed: int, stall_seconds: float, cleanup: ExitStack) -> None:
        assert site.bench.machine
        self._site, self._machine, self._dice = site, site.bench.machine, random.Random(seed)
        self._stall_seconds = stall_seconds
        self.counts: Counter[str] = Counter()
        self._start_agent()
        cleanup.callback(lambda: self._agent.kill())

    def run(self, has_begun: threading.Event, is_over: threading.Event) -> None:
        """Each kind of event happens once while the other slices start. Then they come by chance."""
        self._start_slices()
        events = [
            self._recall_cus,
            self._recall_memory,
            self._recall_memory_through_a_restart,
            self._lose_agent,
            self._resize_cus,
            self._race_for_memory,
            self._admit_old_shim,
        ]
        for event in events:
            self._run_event(event)
        has_begun.wait()
        while not is_over.is_set():
            self._run_event(self._dice.choice(events))
        for tenant in self._tenants:
            tenant.end()
        assert self._agent.stop() == 0, self._agent.log
        checks.check_nothing_is_left(self._machine.books(), self._site.host.registry.folder)

    def _run_event(self, event: Callable[[], None]) -> None:
        try:
            event()
            self._revive_borrowers()
            self._check()
        except AssertionError as error:
            log = "\n".join(self._agent.log.splitlines()[-20:])
            raise AssertionError(f"{event.__name__}: {error}\nThe agent's last lines:\n{log}") from error

    def _start_slices(self) -> None:
        def start(name: str, options: str, *kinds: Kind) -> Tenant:
            return Tenant(self._site, name, 0, options, kinds)

        # First, since CUs are lent for as long as nobody has booked them.
        self._fixed = start("fixed", "--memory 32G --cores 15", _HSA, _OLD_LIGHT)
        lending, ceiling = "--memory 64G --cores 25 --lend cores,memory", f"--max-memory {_CEILING_BYTES}"
        # A light process has no tick, so its slice would lend nothing.
        self._lenders = [
            start("lender", lending, _HSA, _HIP),
            start("both", f"{lending} --max-cores 60", _HIP, _HSA),
        ]
        self._borrowers = [
            start("borrower", f"--memory 1G --cores 10 --max-cores 100 {ceiling}", _HSA, _HSA, _OLD_LIGHT),
            start("batch", f"--best-effort {ceiling}", _HSA, _LIGHT),
        ]
        self._tenants = [*self._lenders, self._fixed, *self._borrowers]
        self._is_working = {tenant: threading.Event() for tenant in self._tenants}
        self._work = {tenant: Work(tenant.workers[0], self._is_working[tenant]) for tenant in self._tenants}
        self._revived_at = time.time()
        for tenant in self._borrowers:
            self._is_working[tenant].set()

    def _recall_cus(self) -> None:
        lender = self._lend_cus()
        if self._dice.random() < 0.3:
            self._restart_agent()
        self._wake(lender)
        self.counts["CU recalls"] += 1

    def _resize_cus(self) -> None:
        lender = self._lend_cus()
        lender.resize_cus(self._dice.choice((10, 25, 35) if lender is self._lenders[0] else (10, 25)))
        self._wake(lender)
        self.counts["CU resizes"] += 1

    def _recall_memory(self) -> None:
        self._lend_memory()
        for tenant in self._dice.sample([*self._lenders, self._fixed], 3):
            self._claim_guarantee(tenant)

    def _recall_memory_through_a_restart(self) -> None:
        self._lend_memory()
        with ThreadPoolExecutor() as pool:
            claims = [pool.submit(self._claim_guarantee, tenant) for tenant in self._lenders]
            time.sleep(self._dice.uniform(0, 0.4))
            self._restart_agent()
            for claim in claims:
                claim.result()

    def _race_for_memory(self) -> None:
        """Lenders stay within their guarantees, so none of their allocations may be refused."""
        self._lend_memory()
        self._borrowers[0].workers[1].start_churning_up_to(4 * GIB, self._dice)
        for tenant in self._lenders:
            tenant.workers[1].start_churning_up_to(
                (tenant.limit_bytes - 8 * GIB) // _CHURN_BLOCKS, self._dice
            )
        for tenant in self._lenders:
            result = tenant.workers[1].finish_churning()
            assert not result.refusals + result.errors, f"{tenant.name} was refused its guarantee: {result}"
        with self._unless_recalled(self._borrowers[0]):
            assert not self._borrowers[0].workers[1].finish_churning().errors
        self.counts["races for memory"] += 1

    def _lose_agent(self) -> None:
        self._lend_memory()
        self._lend_cus()
        is_stopped = self._dice.random() < 0.5
        self._agent.process.send_signal(signal.SIGSTOP if is_stopped else signal.SIGKILL)
        self._wait(
            lambda: all(_cus_in_use(queue) == tenant.cus for tenant, queue in self._queues()),
            "every slice to be back on its own CUs",
            _LAPSE_SECONDS,
        )
        self._claim_guarantee(self._fixed)
        assert not self._borrowers[0].workers[1].take(2 * GIB), "a slice borrowed with no agent"
        self.counts["lapses"] += 1
        if is_stopped:
            self._agent.process.send_signal(signal.SIGCONT)
            self.counts["agent stops"] += 1
        else:
            self._restart_agent()
        self._lend_cus()

    def _admit_old_shim(self) -> None:
        """It cannot say that it is busy or ask for memory, so its slice must get all of its loans back."""
        self._lend_memory()
        lender = self._lend_cus()
        old = Worker(lender, _OLD_HSA)
        lender.workers.append(old)
        self._wait(lambda: not self._is_lending_cus(lender), f"the CUs of {lender.name}, for an old shim")
        self._wait(lambda: not lender.entry().allocations[0].lent_bytes, f"the memory of {lender.name}")
        self._claim_guarantee(lender, old)
        old.client.kill()
        lender.workers.remove(old)
        self.counts["old shims in lenders"] += 1

    def _lend_cus(self) -> Tenant:
        """Returns a lender that has a borrower on its CUs."""
        lender = self._dice.choice(self._lenders)
        self._is_working[lender].clear()
        self._wait(lambda: self._is_lending_cus(lender), f"{lender.name} to lend its CUs", _LOAN_SECONDS)
        return lender

    def _wake(self, lender: Tenant) -> None:
        self._is_working[lender].set()
        self._wait(lambda: not self._is_lending_cus(lender), f"the borrowers to leave {lender.name}")

    def _lend_memory(self) -> None:
        """Together they take more than is unbooked."""
        for tenant in self._tenants:
            tenant.workers[1].release()
        assert not self._borrowers[0].workers[2].take(80 * GIB), "an old shim borrowed"
        for tenant in self._borrowers:
            is_granted = tenant.workers[1].take(self._dice.randrange(20, 70) * GIB)
            self.counts["memory loans" if is_granted else "refused loans"] += 1

    def _claim_guarantee(self, tenant: Tenant, worker: Worker | None = None) -> None:
        # Its runtimes may still need a little.
        room_bytes = application_bytes(tenant.limit_bytes) - tenant.ledger_use().used_bytes - 16 * MIB
        worker = worker or tenant.workers[1]
        assert room_bytes < MIB or worker.take(room_bytes), f"{tenant.name} was refused its guarantee"
        self.counts["guarantees claimed"] += 1

    def _start_agent(self) -> None:
        self._agent = Agent(self._site.bench, "--grace", str(self._stall_seconds))
        self._agent.wait_for_log(" slices")

    def _restart_agent(self) -> None:
        self._check_agent()
        self._agent.kill()
        self._start_agent()
        self.counts["agent kills"] += 1

    def _revive_borrowers(self) -> None:
        """Only a recall may end a process."""
        self._wait(lambda: not any(map(_is_being_recalled, self._borrowers)), "the recalls to end")
        for tenant in self._tenants:
            if tenant in self._borrowers and self._was_recalled(tenant):
                # Some may have had their SIGTERM and not yet have ended.
                for worker in list(tenant.workers):
                    tenant.replace(worker)
                self._work[tenant] = Work(tenant.workers[0], self._is_working[tenant])
                self.counts["memory recalls"] += 1
            assert all(psutil.pid_exists(worker.client.pid) for worker in tenant.workers), (
                f"a process of {tenant.name} was ended with no recall"
            )
            assert not self._work[tenant].error, self._work[tenant].error
        self._revived_at = time.time()

    def _was_recalled(self, tenant: Tenant) -> bool:
        record = tenant.entry().record
        assert record
        return record.end_reason == RECALLED and (record.end_reason_at or 0) > self._revived_at

    @contextlib.contextmanager
    def _unless_recalled(self, tenant: Tenant) -> Iterator[None]:
        try:
            yield
        except ClientError:
            if not self._was_recalled(tenant):
                raise

    def _check(self) -> None:
        books = self._machine.books()
        assert not books.gpus[0].refusals, "the card was full, so memory was overbooked"
        for tenant, size_bytes in checks.held_bytes(books, self._tenants).items():
            most_bytes = _CEILING_BYTES if tenant in self._borrowers else tenant.limit_bytes
            assert size_bytes <= most_bytes, f"{tenant.name} holds {size_bytes} bytes of {most_bytes}"
        checks.check_masks(books, self._tenants)
        for queue in books.compute_queues:
            is_its_own = queue.pid == self._fixed.workers[0].client.pid
            assert all(
                mask == self._fixed.cus if is_its_own else mask.isdisjoint(self._fixed.cus)
                for mask in queue.masks
            ), f"the CUs of the fixed slice were changed or lent, to process {queue.pid}"
        self._wait(
            lambda: all(tenant.cus <= _cus_in_use(queue) for tenant, queue in self._queues()),
            "every queue to have its slice's own CUs",
        )
        self._check_agent()

    def _check_agent(self) -> None:
        assert self._agent.process.poll() in (None, -signal.SIGKILL), "the agent has ended"
        assert "Traceback" not in self._agent.log, "the agent has failed"

    def _queues(self) -> list[tuple[Tenant, Queue]]:
        queues = checks.queues_by_worker(self._machine.books(), self._tenants)
        return [(worker.tenant, queue) for worker, queue in queues]

    def _is_lending_cus(self, lender: Tenant) -> bool:
        return any(
            tenant is not lender and _cus_in_use(queue) & lender.cus for tenant, queue in self._queues()
        )

    def _wait(self, probe: Callable[[], bool], what: str, usual_seconds: float = 0) -> None:
        def after_a_pause() -> bool:
            time.sleep(0.05)  # reading the books holds up the other soak's thread
            return probe()

        wait_for(after_a_pause, what, usual_seconds + self._stall_seconds)


def _cus_in_use(queue: Queue) -> frozenset[int]:
    return frozenset() if queue.paused else queue.mask or frozenset()


def _is_being_recalled(tenant: Tenant) -> bool:
    grant = tenant.entry().grant
    return grant is not None and grant.is_recalled
