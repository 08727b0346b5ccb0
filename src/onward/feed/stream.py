"""Feeds that can only be read in order: loaders over iterable datasets, and any other iterable."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from torch.utils.data import DataLoader, default_collate

from onward import nested
from onward.errors import Halt
from onward.feed import collation, inspection
from onward.feed.base import Delivery, Feed, Label, Outage, Services
from onward.feed.failure import Failure
from onward.feed.pool import InProcess, Job, Pool
from onward.feed.streaming import LaneTicket, Left, Read, Signal, Start, Streamer

_AHEAD = 3


class StreamFeed(Feed):
    """Lanes take turns, as torch's workers do. Their number decides the batches, so it stays what it first was."""

    def __init__(self, source: Any, loader: DataLoader[Any] | None, services: Services, epoch: int, part: int) -> None:
        super().__init__(services, epoch, part)
        self._loader = loader
        self._dataset: Any = source if loader is None else loader.dataset
        self.source_id = f"{part}:stream"
        self.length = inspection.length_of(source)
        self._streamer = Streamer(self._dataset, self._seed, services.ranks.rank)
        if loader is not None:
            lanes = services.memory.setdefault(f"lanes {part}", loader.num_workers)
            self._streamer = replace(
                self._streamer,
                lanes=lanes,
                batch_size=loader.batch_size,
                drop_last=loader.drop_last,
                collate=loader.collate_fn,
                init=loader.worker_init_fn,
                persistent=bool(lanes) and loader.persistent_workers and services.source.is_kept,
            )
            if lanes != loader.num_workers:
                message = (
                    f"The stream is still read by {lanes} workers, not {loader.num_workers}: "
                    "with an iterable dataset, their number decides the batches."
                )
                services.journal.once("lanes", "notice", message)
        if not self._streamer.lanes:
            self._streamer.as_opened = services.source.as_opened
        inspection.set_epoch(self._dataset, epoch)
        count = max(1, self._streamer.lanes)
        self._places: list[dict[str, Any]] = [
            {"taken": 0, "read": 0, "state": None, "forgiven": (), "ended": False, "glimpse": ""}
        ] * count
        self._turn = 0
        self._jobs: list[deque[Job]] = [deque() for _ in range(count)]
        self._runner: InProcess | Pool | None = None
        self._carried = self._afresh = False

    def set_epoch(self) -> None:
        inspection.set_epoch(self._dataset, self.epoch)
        if self._streamer.persistent:
            left = self.services.memory.get(f"left {self.part}", {})
            self._places = [place | {"carried": left.get(lane)} for lane, place in enumerate(self._places)]

    def fingerprint(self) -> dict[str, Any]:
        return {"length": inspection.length_of(self._dataset), "fingerprint": inspection.own_fingerprint(self._dataset)}

    def dataset_size(self) -> int:
        read = sum(place["read"] for place in self._places)
        return max(inspection.length_of(self._dataset) or 0, read, self.services.memory.get(f"read {self.part}", 0))

    def bookmark(self) -> dict[str, Any]:
        return {"lanes": list(self._places), "turn": self._turn, "size": self._streamer.batch_size}

    def seek(self, bookmark: dict[str, Any]) -> None:
        if len(bookmark.get("lanes", ())) != len(self._places):
            self._note_inexact("the source is of another kind than before, so its epoch starts again")
            return
        self._places, self._turn = list(bookmark["lanes"]), bookmark["turn"]
        inspection.set_epoch(self._dataset, self.epoch)
        if not self.in_place:
            taken = sum(place["taken"] for place in self._places if not place["ended"])
            self.services.begin_replay(taken, "A state_dict that holds all of the stream's state would save this time.")
        if bookmark["size"] != self._streamer.batch_size:
            self._note_inexact("the stream's batch size has changed, so some of this epoch may be repeated or left out")
            size = self._streamer.batch_size or 1
            self._places = [
                place | {"taken": place["read"] // size, "forgiven": (), "glimpse": "", "earlier": None}
                for place in self._places
            ]

    def close(self) -> None:
        if self._runner is not None:
            self._runner.close()
        self._runner = None
        self._streamer = replace(self._streamer, _open={})
        for jobs in self._jobs:
            jobs.clear()

    def _start(self) -> InProcess | Pool:
        loader, lanes = self._loader, self._streamer.lanes
        if loader is not None and lanes and self.services.worker_cap is None:
            return Pool(
                self._streamer,
                self.services,
                loader,
                lanes,
                self._draws(),
                late=any(one["taken"] for one in self._places),
            )
        self._carry_state_over()
        return InProcess(self._streamer, self.services, loader)

    def _carry_state_over(self) -> None:
        """In the main process a dataset keeps its state from one epoch to the next; a resume must give it back."""
        ended = self.services.memory.get(f"state {self.part}")
        untouched = not self._streamer.lanes and not self._places[0]["taken"]
        if ended is not None and untouched and self.services.restored_since_load:
            self._dataset.load_state_dict(nested.clone(ended))
            inspection.set_epoch(self._dataset, self.epoch)
            self._carried = True
        self.services.restored_since_load = False

    def _ask_ahead(self, runner: InProcess | Pool, depth: int = _AHEAD) -> None:
        for lane, (place, jobs) in enumerate(zip(self._places, self._jobs, strict=True)):
            while not place["ended"] and len(jobs) < depth:
                start = None if jobs else self._start_at(place)
                jobs.append(runner.submit(LaneTicket(lane, place["taken"] + len(jobs), start), lane))

    def _start_at(self, place: dict[str, Any]) -> Start:
        known = place["state"], place["read"], place["forgiven"], place["glimpse"], self.in_place
        return Start(*known, place.get("earlier"), place.get("first"), place.get("carried"), self._afresh)

    def _next(self) -> Delivery | None:
        failures: list[Failure] = []
        outage = Outage(self)
        while not all(place["ended"] for place in self._places):
            lane = self._turn
            place, jobs = self._places[lane], self._jobs[lane]
            if place["ended"]:
                self._turn = (lane + 1) % len(self._places)
                continue
            runner = self._runner = self._runner or self._start()
            self._ask_ahead(runner, 1 if failures else _AHEAD)
            result = runner.result(jobs[0])
            if isinstance(result, Read):
                if not outage.end() and failures and not result.dropped:
                    self._note_recovery(failures[0])
                return self._accept(lane, result)
            if result is Signal.LOST_PLACE:  # a worker that died further on took this batch with it
                result = next((job.result for job in jobs if isinstance(job.result, Failure)), result)
            jobs.clear()
            if isinstance(result, Failure):
                failures.append(result)
                self._recover(lane, failures, outage)
            elif result is Signal.END and (self._carried or (failures and not place["taken"] and not self._afresh)):
                # To some datasets, a state from an epoch's end means "nothing is left".
                self._carried, self._afresh = False, True
            elif result is not Signal.LOST_PLACE:
                self._keep(lane, result)
                self._places[lane] = place | {"ended": True}
        self.services.memory[f"read {self.part}"] = self.dataset_size()
        if not self._streamer.lanes and self._places[0]["state"] is not None:
            self.services.memory[f"state {self.part}"] = nested.clone(self._dataset.state_dict())
        raise StopIteration

    def _keep(self, lane: int, left: Any) -> None:
        """Workers start afresh for each pass, so what persistent ones would have kept is handed to the next."""
        if not isinstance(left, Left):
            return
        key = f"left {self.part}"
        self.services.memory[key] = self.services.memory.get(key, {}) | {lane: left.changes}
        for place in left.unstorable:
            message = (
                f"The stream keeps an iterator, {place}, which persistent workers would take into the next epoch. Here "
                "each epoch starts without it. If it should go on, read the stream with run.steps as one endless pass."
            )
            self.services.journal.once(place, "warning", message, step=self.step)

    def _recover(self, lane: int, failures: list[Failure], outage: Outage) -> None:
        """The first try is a plain one, the second leaves bad samples out, and after that it is not the samples."""
        failure, place = failures[-1], self._places[lane]
        if failure.shortage and self._runner is not None and self._runner.workers:
            self._lower_workers(failures.pop(), 0)
            self.close()
        elif self._loader is None and isinstance(self._dataset, Iterator):
            raise failure.as_error()  # it cannot be read a second time
        elif len(failures) == 2 and failure.raised:
            self._places[lane] = place | {"forgiven": (*place["forgiven"], place["taken"])}
        elif len(failures) > 2:
            self._places[lane] = place | {"forgiven": tuple(n for n in place["forgiven"] if n != place["taken"])}
            if not failure.raised and not failure.hung:
                raise Halt(
                    f"Halted at step {self.step:,}: batch {place['taken']:,} of the stream {failure.reason}, each "
                    "time. "
                    "A stream cannot be read past that. Mend the data, or use a map-style dataset, then run again."
                )
            # Storage that has given the records before this one is not down.
            alone = failure.slot > (place["read"] if place["state"] is not None else 0)
            bad = failure.slot >= 0 and failure.raised and not failure.passing and (alone or not failure.absent)
            if bad and self.step and all(one.slot == failure.slot for one in failures[-2:]):
                message = (
                    f"Halted at step {self.step:,}: {self._label(lane, failure.slot).name} {failure.reason}, "
                    "each time. "
                    "A generator that has raised cannot be read on. Mend that record, or catch the error in the "
                    "generator and pass over the record, then run again."
                )
                if not failure.mistake:
                    raise Halt(message)
                self.services.journal.record(
                    "notice", message.replace("Halted at step", "Step"), own=True, step=self.step
                )
            if failure.mistake or self.step == 0:
                raise failure.as_error()
            outage.wait(failure)
            del failures[1:]

    def _accept(self, lane: int, read: Read) -> Delivery:
        if read.strayed:
            self._note_inexact(
                "the stream gave other samples when it was read again. Its order must not depend on the clock, on "
                "unseeded generators, or on an iterator that outlives the epoch"
            )
        if read.incomplete and not read.strayed:
            message = (
                "The stream's state_dict does not hold all of its state, as when it leaves out a shuffle buffer, so "
                "its place was found by replay instead. No sample is lost."
            )
            self.services.journal.once("incomplete state", "notice", message, step=self.step)
        self._keep(lane, read.left)
        if read.dropped:
            self._set_aside([(self._label(lane, at), reason) for at, reason in read.dropped], len(read.places))
        place = self._places[lane]
        furthest = max([*read.places, *(at for at, _ in read.dropped)])
        moved = {"taken": place["taken"] + 1, "read": furthest + 1, "state": read.state, "ended": read.last}
        moved["glimpse"], moved["first"] = read.glimpse, place.get("first") if place["taken"] else read.first
        moved["earlier"] = None if read.state is None else (place["state"], place["read"])
        self._places[lane] = place | moved
        self._jobs[lane].popleft()
        self._turn, self._carried, self._afresh = (lane + 1) % len(self._places), False, False
        return self._deliver(lane, place["taken"], read)

    def _label(self, lane: int, at: int) -> Label:
        noun = "batch" if self._streamer.batch_size is None else "sample"
        return Label(f"{noun} {at:,} of the stream" + (f" in worker {lane}" if self._streamer.lanes > 1 else ""))

    def _deliver(self, lane: int, number: int, read: Read) -> Delivery:
        delivery = Delivery(read.batch, self, lambda: self._label(lane, read.places[0]), others=self._upcoming)
        collate, size = self._streamer.collate, self._streamer.batch_size
        if size is not None and collate is not None:
            first = self._label(lane, read.places[0]).name
            delivery.label = lambda: Label(f"the batch that starts with {first}")
            delivery.count, delivery.full_count = len(read.places), len(read.places) + len(read.dropped)
            delivery.sample_label = lambda slot: self._label(lane, read.places[slot])
            delivery.collate = collation.seeded(
                collate, lambda: inspection.generators_in(collate), self._draws(lane, number)
            )
            if collate is default_collate:
                delivery.samples = lambda: collation.uncollate(read.batch, len(read.places))
            elif not self._streamer.lanes:
                delivery.samples = lambda: read.samples
        return delivery

    def _upcoming(self) -> Iterator[Delivery]:
        """Batches that are on their way anyhow. Looking does not take them."""
        if (runner := self._runner) is None:
            return
        self._ask_ahead(runner)
        by_turn = [job for jobs in itertools.zip_longest(*self._jobs) for job in jobs if job is not None]
        for job in by_turn[:_AHEAD]:
            if isinstance(read := runner.result(job), Read):
                yield self._deliver(job.ticket.lane, job.ticket.number, read)
