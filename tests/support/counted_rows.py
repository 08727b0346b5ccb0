"""Counting the rows that all processes read, and a stream that does. An unedited script may import it."""

import os
import random

import torch

BUFFER = 16
COUNTER = {}


def count_rows_in(path):
    COUNTER["file"] = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT)


def counted(_=None):
    return os.write(COUNTER["file"], b".")


class Lines(torch.utils.data.IterableDataset):
    """A stream with a state of its own, which holds its shuffle buffer unless it is "forgetful"."""

    def __init__(self, rows, kind):
        self.rows, self.kind, self.start, self.at, self.buffer = rows, kind, None, 0, []

    def state_dict(self):
        return {"at": self.at, "buffer": [] if self.kind == "forgetful lines" else list(self.buffer)}

    def load_state_dict(self, state):
        self.start = state

    def __iter__(self):
        start, self.start = self.start or {"at": 0, "buffer": []}, None
        self.at, self.buffer = start["at"], list(start["buffer"])
        return self._rows(torch.utils.data.get_worker_info())

    def _rows(self, worker):
        rows = range(worker.id, self.rows, worker.num_workers) if worker else range(self.rows)
        while self.at < len(rows) or self.buffer:
            while self.at < len(rows) and len(self.buffer) < BUFFER:
                self.buffer.append(counted() and rows[self.at])
                self.at += 1
            row = self.buffer.pop(self.at * 7919 // 3 % len(self.buffer))
            points = torch.tensor([row % 7, row % 11, row % 13, row % 17]) / 10
            rarely = self.kind == "drawing lines" and row % 400 < 2
            yield {"points": points + (random.random() if rarely else 0), "labels": points.sum()}
