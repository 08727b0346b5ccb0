"""Sources of data to draw from. Each gives 24 samples an epoch, in batches that `as_pair` understands."""

import io
import random
import tarfile

import numpy as np
import torch
from torch.utils import data

SIZE, BATCH = 24, 4
POINTS = torch.randn(SIZE, 8, generator=torch.Generator().manual_seed(1))


def as_pair(batch):
    return (batch["x"], batch["y"]) if isinstance(batch, dict) else batch


def sample(index):
    return POINTS[index] + 0.1 * (torch.randn(8) + random.random() + np.random.normal()), index % 3


def own_share(items, rank, world):
    info, items = data.get_worker_info(), list(items)[rank::world]
    return items[info.id :: info.num_workers] if info else items


class Scale:
    factor = 1.0

    def __call__(self, x):
        return x * self.factor


class Table(data.Dataset):
    def __init__(self, broken=None):
        self.transform, self.broken, self.cache = Scale(), broken, {}

    def __len__(self):
        return SIZE

    def __getitem__(self, index):
        if index == self.broken:
            raise OSError("truncated")
        x, y = sample(index)
        return self.transform(x + self.cache.setdefault(index, POINTS[index] / 8)), y


class Reshuffling(data.Sampler):
    """Each epoch's order builds on the last one's."""

    def __init__(self, rank, world):
        self.order, self.epochs = list(range(rank, SIZE, world)), 0

    def __len__(self):
        return len(self.order)

    def __iter__(self):
        random.Random(self.epochs).shuffle(self.order)
        yield from self.order
        self.epochs += 1


class Counting(Reshuffling):
    at = 0

    def __iter__(self):
        order = random.Random(self.epochs).sample(self.order, len(self.order))
        while self.at < len(order):
            self.at += 1
            yield order[self.at - 1]
        self.at, self.epochs = 0, self.epochs + 1

    def state_dict(self):
        return {"at": self.at, "epochs": self.epochs}

    def load_state_dict(self, state):
        vars(self).update(state)


class Stream(data.IterableDataset):
    def __init__(self, rank, world):
        self.rank, self.world, self.passes = rank, world, 0

    def __iter__(self):
        self.passes += 1
        return map(sample, own_share(random.Random(self.passes).sample(range(SIZE), SIZE), self.rank, self.world))


class Buffered(Stream):
    """Its state leaves its shuffle buffer out, unless that has room for one sample only."""

    read = start = 0

    def __init__(self, rank, world, room):
        super().__init__(rank, world)
        self.room = room

    def __iter__(self):
        indices, held = own_share(range(SIZE), self.rank, self.world), []
        self.read, self.start = self.start, 0
        while self.read < len(indices) or held:
            while self.read < len(indices) and len(held) < self.room:
                held.append(indices[self.read])
                self.read += 1
            yield sample(held.pop(self.read * 7 % len(held)))

    def state_dict(self):
        return {"read": self.read}

    def load_state_dict(self, state):
        self.start = state["read"]


def _shuffled(dataset, rank, world, kind=data.DataLoader, **options):
    sampler = data.DistributedSampler(dataset, world, rank) if world > 1 else None
    return kind(dataset, BATCH, shuffle=sampler is None, sampler=sampler, **options)


def _arrow():
    import datasets

    return datasets.Dataset.from_dict({"x": POINTS.tolist(), "y": [index % 3 for index in range(SIZE)]})


def _arrow_stream(rank, world, buffer, **options):
    stream = _arrow().shard(world, rank).to_iterable_dataset(num_shards=4)
    stream = stream.shuffle(seed=0, buffer_size=buffer) if buffer else stream
    return data.DataLoader(stream.with_format("torch"), BATCH, **options)


def _tar_shards(rank, world, **options):
    import webdataset

    paths = [f"shard-{rank}-{number}.tar" for number in range(2)]
    for number, path in enumerate(paths):
        with tarfile.open(path, "w") as archive:
            for index in range(rank, SIZE, world)[number::2]:
                member = tarfile.TarInfo(f"{index}.cls")
                member.size = len(text := str(index).encode())
                archive.addfile(member, io.BytesIO(text))
    stream = webdataset.WebDataset(paths, shardshuffle=2, detshuffle=True, seed=0, nodesplitter=None)
    stream = stream.compose(webdataset.detshuffle(6, initial=3)).map(lambda record: sample(int(record["cls"])))
    return data.DataLoader(stream, BATCH, **options)


class Cuts(data.Dataset):
    def __getitem__(self, cuts):
        return data.default_collate([sample(int(cut.id)) for cut in cuts])


def _lhotse(rank, world, kind, **options):
    import lhotse

    cuts = lhotse.CutSet([lhotse.MonoCut(str(index), 0, 1 + index % 2 / 10, 0) for index in range(SIZE)])
    sampler = getattr(lhotse.dataset, kind)(cuts, max_cuts=BATCH, shuffle=True, rank=rank, world_size=world)
    return data.DataLoader(Cuts(), batch_size=None, sampler=sampler, **options)


def _torchdata(dataset, rank, world, **options):
    from torchdata.stateful_dataloader import StatefulDataLoader

    if isinstance(dataset, data.IterableDataset):
        return StatefulDataLoader(dataset, BATCH, **options)
    return _shuffled(dataset, rank, world, StatefulDataLoader, **options)


def _accelerate(stateful, **options):
    from accelerate import Accelerator, DataLoaderConfiguration

    accelerator = Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(use_stateful_dataloader=stateful))
    return accelerator.prepare(data.DataLoader(Table(), BATCH, shuffle=True, **options))


def _persistent(dataset, num_workers):
    return data.DataLoader(dataset, BATCH, num_workers=max(1, num_workers), persistent_workers=True)


def _weighted(rank, world, **options):
    sampler = data.WeightedRandomSampler(torch.arange(1.0, SIZE + 1).roll(rank), SIZE // world)
    return data.DataLoader(Table(), BATCH, sampler=sampler, **options)


SOURCES = {
    "shuffled": lambda r, w, **o: _shuffled(Table(), r, w, **o),
    "broken file": lambda r, w, **o: _shuffled(Table(broken=7), r, w, **o),
    "subset": lambda r, w, **o: _shuffled(data.Subset(Table(), range(SIZE - 1, 3, -1)), r, w, drop_last=True, **o),
    "weighted": _weighted,
    "reshuffling sampler": lambda r, w, **o: data.DataLoader(Table(), BATCH, sampler=Reshuffling(r, w), **o),
    "sampler with a state": lambda r, w, **o: data.DataLoader(Table(), BATCH, sampler=Counting(r, w), **o),
    "list": lambda r, w, **o: [(x, torch.arange(BATCH) % 3) for x in POINTS[r::w].split(BATCH)],
    "function": lambda r, w, **o: lambda step: data.default_collate(list(map(sample, random.sample(range(SIZE), 4)))),
    "stream": lambda r, w, **o: data.DataLoader(Stream(r, w), BATCH, **o),
    "persistent stream": lambda r, w, **o: _persistent(Stream(r, w), **o),
    "stream with a state": lambda r, w, **o: data.DataLoader(Buffered(r, w, 1), BATCH, **o),
    "stream with half a state": lambda r, w, **o: data.DataLoader(Buffered(r, w, 7), BATCH, **o),
    "persistent stream with half a state": lambda r, w, **o: _persistent(Buffered(r, w, 7), **o),
    "datasets": lambda r, w, **o: _shuffled(_arrow().with_format("torch"), r, w, **o),
    "datasets stream": lambda r, w, **o: _arrow_stream(r, w, 0, **o),
    "datasets shuffled stream": lambda r, w, **o: _arrow_stream(r, w, 6, **o),
    "webdataset": _tar_shards,
    "lhotse": lambda r, w, **o: _lhotse(r, w, "SimpleCutSampler", **o),
    "lhotse dynamic": lambda r, w, **o: _lhotse(r, w, "DynamicCutSampler", **o),
    "torchdata": lambda r, w, **o: _torchdata(Table(), r, w, **o),
    "torchdata stream": lambda r, w, **o: _torchdata(Buffered(r, w, 7), r, w, **o),
    "accelerate": lambda r, w, **o: _accelerate(False, **o),
    "accelerate with a state": lambda r, w, **o: _accelerate(True, **o),
}
