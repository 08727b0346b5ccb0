"""Hand-written loops of every shape end with the bits and the files of the script alone, however they are stopped."""

import pytest
from loops import Script

pytestmark = pytest.mark.usefixtures("in_tmp_path")

LOOPS = {
    "at module level": """
        USUAL
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.7)
        loader, history = DataLoader(Points(), 4, shuffle=True), []
        for epoch in range(4):
            total = 0
            for number, batch in enumerate(loader):
                total += update(model, optimizer, batch) * (number + 1)
            scheduler.step()
            history.append(total)
        report(model, history)
    """,
    "in functions": """
        def train(model, optimizer, loader, epoch):
            model.train()
            losses = []
            for batch in loader:
                losses.append(update(model, optimizer, batch))
            return sum(losses) / len(losses)

        @torch.no_grad()
        def validate(model, loader):
            model.eval()
            return sum(F.mse_loss(model(x), y).item() for x, y in loader)

        def main():
            model = network()
            optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
            scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.5)
            loader, held_out, best = DataLoader(Points(), 4, shuffle=True), DataLoader(Points(8), 4), 1e9
            with open("log.csv", "w") as log:
                for epoch in range(4):
                    torch.save(model.state_dict(), f"before-{epoch}.pt")
                    log.write(f"epoch {epoch}\\n")
                    loss, error = train(model, optimizer, loader, epoch), validate(model, held_out)
                    scheduler.step(error)
                    log.write(f"{loss},{error}\\n")
                    if error < best:
                        best = error
                        torch.save(model.state_dict(), "best.pt")
            report(model, best, torch.load("best.pt")["0.bias"])

        main()
    """,
    "one function for both phases": """
        USUAL
        loaders = {phase: DataLoader(Points(), 4, shuffle=True) for phase in ("train", "val")}

        def run(phase):
            model.train(phase == "train")
            total = 0
            for x, y in loaders[phase]:
                loss = F.mse_loss(model(x), y)
                if phase == "train":
                    optimizer.zero_grad()
                    loss.backward()
                    optimizer.step()
                total += loss.item()
            return total

        history = [run("val")]
        for epoch in range(3):
            for phase in ("val", "train"):
                history.append(run(phase))
        report(model, history, run("val"))
    """,
    "while, with a batch drawn ahead": """
        USUAL
        data = torch.randn(100, 5)

        def get_batch():
            rows = data[torch.randint(100, (8,))]
            return rows[:, :4], rows[:, 4]

        (x, y), step, smooth = get_batch(), 0, None
        while True:
            for group in optimizer.param_groups:
                group["lr"] = 0.01 / (1 + step)
            for micro in range(2):
                loss = F.mse_loss(model(x), y) / 2
                x, y = get_batch()
                loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            smooth = loss.item() if smooth is None else 0.9 * smooth + 0.1 * loss.item()
            step += 1
            if step > 14:
                break
        report(model, smooth, step)
    """,
    "in a class, with break, continue, try and return": """
        class Trainer:
            def __init__(self):
                self.net, self.step, self.loader = network(), 0, DataLoader(Points(), 4, shuffle=True)
                self.opt = torch.optim.AdamW(self.net.parameters(), 0.01)
                self.average = copy.deepcopy(self.net).requires_grad_(False)

            def _step(self, batch):
                update(self.net, self.opt, batch)
                for own, other in zip(self.average.parameters(), self.net.parameters()):
                    own.lerp_(other.detach(), 0.1)

            def fit(self):
                while self.step < 100:
                    for number, batch in enumerate(self.loader):
                        if number == 1:
                            continue
                        if number == 5:
                            break
                        try:
                            self._step(batch)
                        except MemoryError:
                            continue
                        self.step += 1
                        if self.step >= 18:
                            return self.step * 2
                return "never"

        trainer = Trainer()
        report(trainer.fit(), trainer.net, trainer.average)
    """,
    "no loader and no optimizer": """
        rnn, head, text, rate = nn.GRU(4, 8), nn.Linear(8, 4), torch.randn(41, 3, 4), 0.1

        def train():
            hidden = None
            for start in range(0, 40, 5):
                out, hidden = rnn(text[start : start + 5], hidden if hidden is None else hidden.detach())
                rnn.zero_grad(), head.zero_grad()
                F.mse_loss(head(out), text[start + 1 : start + 6]).backward()
                for one in [*rnn.parameters(), *head.parameters()]:
                    one.data.add_(one.grad, alpha=-rate)

        try:
            for epoch in range(3):
                train()
                rate /= 2
        except KeyboardInterrupt:
            pass
        report(rnn, head)
    """,
    "shuffled by hand": """
        w, rng = torch.zeros(4, requires_grad=True), np.random.default_rng(0)
        optimizer, x, rows = torch.optim.Adam([w], 0.1), torch.randn(3000, 4), list(range(3000))

        def batches():
            rng.shuffle(rows)
            for start in range(0, 12, 4):
                yield x[rows[start : start + 4]] + torch.rand(4)

        for epoch in range(3):
            for chosen in torch.randperm(12).split(4):
                optimizer.zero_grad()
                (x[chosen] @ w - 1).square().mean().backward()
                optimizer.step()
            for some in batches():
                optimizer.zero_grad()
                (some @ w - 1).square().mean().backward()
                optimizer.step()
        report(w)
    """,
    "two optimizers, whose gradients mix": """
        critic, maker = network(), nn.Linear(4, 4)
        first, second = torch.optim.Adam(critic.parameters(), 0.01), torch.optim.RMSprop(maker.parameters(), 0.01)
        for epoch in range(3):
            for (x, _), (z, _) in zip(DataLoader(Points(), 4, shuffle=True), DataLoader(Points(30), 4, shuffle=True)):
                (critic(maker(z).detach()).mean() - critic(x).square().mean()).backward()
                first.step()
                first.zero_grad()
                second.zero_grad()
                critic(maker(z)).square().mean().backward()
                second.step()
        report(critic, maker)
    """,
    "accumulation over the epoch's end, with a scaler": """
        from tqdm import tqdm
        USUAL
        scaler, loader, seen = torch.amp.GradScaler("cpu", growth_interval=3), DataLoader(Points(), 4, shuffle=True), 0
        for epoch in tqdm(range(4)):
            bar = tqdm(enumerate(loader), total=len(loader))
            for number, (x, y) in bar:
                with torch.autocast("cpu", torch.bfloat16):
                    loss = F.mse_loss(model(x).float(), y)
                scaler.scale(loss).backward()
                if (seen := seen + 1) % 2 == 0 or number == 2:
                    scaler.step(optimizer)
                    scaler.update()
                    optimizer.zero_grad()
                bar.set_postfix(loss=loss.item())
        report(model, scaler.get_scale())
    """,
    "a rollout, and then its updates": """
        USUAL
        class World:
            def __init__(self):
                self.place, self.rng = np.zeros(4, np.float32), np.random.default_rng(1)
            def step(self, action):
                self.place = (0.9 * self.place + 0.1 * action + self.rng.normal(size=4)).astype(np.float32)
                return self.place

        world, seen, order = World(), torch.zeros(8, 4), np.arange(8)
        for iteration in range(3):
            model.eval()
            for moment in range(8):
                with torch.no_grad():
                    seen[moment] = torch.tensor(world.step(model(seen[moment - 1][None]).item()))
            model.train()
            for again in range(3):
                np.random.shuffle(order)
                for start in range(0, 8, 4):
                    update(model, optimizer, (some := seen[order[start : start + 4]], some.sum(1)))
        report(model, world.place)
    """,
    "an optimizer for each epoch, and models for each round": """
        model, loader = network(), DataLoader(Points(12), 4, shuffle=True)
        for round in range(3):
            results = []
            for client in range(2):
                local = copy.deepcopy(model)
                optimizer = torch.optim.SGD(local.parameters(), 0.01 / (1 + round), momentum=0.9)
                for batch in loader:
                    update(local, optimizer, batch)
                results.append(local.state_dict())
            model.load_state_dict({key: (results[0][key] + results[1][key]) / 2 for key in results[0]})
        report(model)
    """,
    "folds": """
        scores = []
        for fold in range(3):
            model = network()
            optimizer, loader = torch.optim.Adam(model.parameters(), 0.01), DataLoader(Points(12 + 4 * fold), 4, True)
            for epoch in range(2):
                for batch in loader:
                    loss = update(model, optimizer, batch)
            scores.append(loss)
            with open("scores.txt", "a") as file:
                print(fold, loss, file=file)
        report(model, scores)
    """,
    "pretraining, and then fine-tuning": """
        def fit(model, loader, patience):
            optimizer = torch.optim.Adam(model.parameters(), 0.01)
            for epoch in range(10):
                for batch in loader:
                    loss = update(model, optimizer, batch)
                if epoch >= patience:
                    print("stopping early")
                    break
            return loss

        model = network()
        first = fit(model, DataLoader(Points(), 4, shuffle=True), 1)
        with torch.no_grad():
            x = torch.randn(20, 4)
            features = torch.utils.data.TensorDataset(model[:4](x), x.sum(1))
        head = nn.Sequential(nn.Linear(16, 1), nn.Flatten(0))
        report(first, fit(head, DataLoader(features, 4, shuffle=True), 2), model, head)
    """,
}
KEPT = {
    "next": """
        batches = iter(loader)
        for step in range(20):
            try:
                batch = next(batches)
            except StopIteration:
                batches = iter(loader)
                batch = next(batches)
            update(model, optimizer, batch)
    """,
    "a generator that cycles": """
        def cycle(loader):
            while True:
                for batch in loader:
                    yield batch

        batches = cycle(loader)
        for step in range(20):
            update(model, optimizer, next(batches))
    """,
    "itertools.cycle": """
        for step, batch in zip(range(20), itertools.cycle(loader)):
            update(model, optimizer, batch)
    """,
    "so many of a cycle in each epoch": """
        batches = (batch for _ in itertools.count() for batch in loader)
        for epoch in range(5):
            for batch in itertools.islice(batches, 4):
                update(model, optimizer, batch)
    """,
    "a generator that is made anew": """
        def numbered(source, scale):
            for number, (x, y) in enumerate(source):
                yield x * scale + number + torch.rand(4), y

        batches = None
        for step in range(20):
            if batches is None or (batch := next(batches, None)) is None:
                batches = numbered(loader, step + 1)
                batch = next(batches)
            update(model, optimizer, batch)
    """,
    "a prefetcher": """
        class Prefetcher:
            def __init__(self, loader):
                self.batches = iter(loader)
                self.ahead = next(self.batches)
            def next(self):
                batch, self.ahead = self.ahead, next(self.batches, None)
                return batch

        for epoch in range(3):
            prefetcher = Prefetcher(loader)
            while (batch := prefetcher.next()) is not None:
                update(model, optimizer, batch)
    """,
    "a wrapper that loads ahead and augments": """
        from collections import namedtuple
        from typing import TypeVar
        Batch, Any = namedtuple("Batch", "x y"), TypeVar("Any")

        def augmented(loader):
            batch = None
            for x, y in loader:
                ahead = Batch(x + random.random() + torch.rand(4), y)
                if batch is not None:
                    yield batch
                batch = ahead
            yield batch

        for epoch in range(4):
            for batch in augmented(loader):
                update(model, optimizer, batch)
    """,
    "a loader that never ends": """
        class Endless(DataLoader):
            def __init__(self, *given, **named):
                super().__init__(*given, **named)
                self.batches = super().__iter__()
            def __iter__(self):
                for _ in range(5):
                    yield next(self.batches)

        class Order:
            def __iter__(self):
                while True:
                    yield from torch.randperm(22).tolist()

        endless = Endless(Points(), 4, sampler=Order(), num_workers=loader.num_workers)
        for epoch in range(4):
            for batch in endless:
                update(model, optimizer, batch)
    """,
    "a stream": """
        class Stream(torch.utils.data.IterableDataset):
            def __iter__(self):
                return map(Points().__getitem__, random.sample(range(22), 12))

        stream = DataLoader(Stream(), 4, num_workers=loader.num_workers)
        for epoch in range(4):
            for batch in stream:
                update(model, optimizer, batch)
    """,
    "validation": """
        workers = {"num_workers": loader.num_workers, "persistent_workers": loader.persistent_workers}
        held_out = DataLoader(Points(8), 4, **workers)
        errors = []
        for epoch in range(3):
            for batch in loader:
                update(model, optimizer, batch)
            errors += [x.sum().item() for x, _ in held_out]
        model[0].bias.data += sum(errors)
    """,
}
WORKERS = {"none": "", "workers": "num_workers=2", "persistent": "num_workers=2, persistent_workers=True"}


@pytest.mark.parametrize("shape", LOOPS)
@pytest.mark.quick("in functions", "pretraining*", "accumulation*", "while, with*", "two optimizers*")
def test_a_loop_resumes(scripts, shape):
    Script(scripts, LOOPS[shape]).assert_resumes(again=4)


@pytest.mark.parametrize(
    ("shape", "workers"),
    [
        pytest.param(
            shape,
            workers,
            marks=[pytest.mark.slow]
            * bool(own and shape not in ("next", "validation", "a wrapper that loads ahead and augments")),
        )
        for shape in KEPT
        for workers, own in WORKERS.items()
    ],
)
@pytest.mark.quick("next-none", "validation-persistent", "a wrapper that loads*", "so many of a cycle*")
def test_a_loader_resumes(scripts, shape, workers):
    text = f"""
        USUAL
        loader = DataLoader(Points(), 4, shuffle=True, {WORKERS[workers]})
        {KEPT[shape].strip()}
        report(model)
    """
    Script(scripts, text).assert_resumes()
