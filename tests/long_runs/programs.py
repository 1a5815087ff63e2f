"""Generates ordinary training programs, from the shapes that real scripts have."""

import random
import re
from dataclasses import dataclass
from textwrap import indent

IMPORTS = """\
import contextlib, copy, itertools, random
import numpy as np, torch, nbdist, witness
from collections import defaultdict, deque
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset"""
DEFINITIONS = {
    "Net": """\
class Net(nn.Module):
    def __init__(self, norm, dropout):
        super().__init__()
        self.first, self.last = nn.Linear(4, 6), nn.Linear(6, 1)
        self.middle = nn.Sequential(norm(6), nn.Tanh(), nn.Dropout(dropout))
        self.register_buffer("calls", torch.zeros(()), persistent=False)
    def forward(self, x):
        self.calls += self.training
        return self.last(self.middle(self.first(x + 0.01 * self.calls)))""",
    "Augmented": """\
class Augmented(torch.utils.data.Dataset):
    def __init__(self, rows):
        self.rows = rows
    def __len__(self):
        return len(self.rows)
    def __getitem__(self, index):
        row = self.rows[index] + 0.1 * (torch.randn(5) + random.random() + np.random.rand())
        return row[:4], row[4:]""",
    "Listed": """\
class Listed(torch.utils.data.Dataset):
    def __init__(self, rows):
        self.items = [{"row": row.clone(), "seen": 0} for row in rows]
        self.items += [{"tokens": [n, n + 1]} for n in range(1024)]
        self.size, self.first = len(rows), self.items[0]
    def __len__(self):
        return self.size
    def __getitem__(self, index):
        item = self.items[index]
        if index < 2 and torch.utils.data.get_worker_info() is None:
            self.first["seen"] += 1 - index
            item["row"].mul_(1 - 0.1 * index)
        return item["row"][:4] + 0.1 * item["seen"], item["row"][4:]""",
    "Stream": """\
class Stream(torch.utils.data.IterableDataset):
    def __init__(self, rows):
        self.rows = rows
    def __iter__(self):
        worker = torch.utils.data.get_worker_info()
        own = list(self.rows[worker.id :: worker.num_workers] if worker else self.rows)
        random.shuffle(own)
        for row in own:
            yield row[:4], row[4:]""",
    "cycle": """\
def cycle(loader):
    while True:
        for batch in loader:
            yield batch""",
    "Meters": """\
class Meters:
    def __init__(self):
        self.windows, self.seen = defaultdict(lambda: deque(maxlen=3)), 0
    def log_every(self, batches):
        for batch in batches:
            yield batch
            self.seen += 1""",
    "make_counter": """\
def make_counter():
    count = 0
    def tick():
        nonlocal count
        count += 1
        return count
    return tick""",
    "Clock": "class Clock:\n    ticks = 0",
    "tqdm": "from tqdm.auto import tqdm",
    "torchmetrics": "import torchmetrics",
    "fully_shard": "from torch.distributed.fsdp import fully_shard",
    "StatefulDataLoader": "from torchdata.stateful_dataloader import StatefulDataLoader",
}
# How a pass over the batches begins. Each binds `batch`, and runs at most six times.
PASSES = {
    "for": "for batch in loader:",
    "enumerate": "for i, batch in enumerate(loader, 1):",
    "tqdm": "for batch in (bar := tqdm(loader)):\n    bar.set_description(f'{len(history)}')",
    "zip": "for i, batch in zip(range(5), loader):",
    "two loaders": "for batch, (z, _) in zip(loader, held_out):\n    history.append(z.sum())",
    "walrus": "it = iter(loader)\nwhile batch := next(it, None):",
    "log_every": "for batch in meters.log_every(loader):",
    "break": "for i, batch in enumerate(loader):\n    if i == 4:\n        break",
    "cycle": "for batch in itertools.islice(endless, 5):",
    "next": "for i in tqdm(range(5)):\n    batch = next(endless)",
    "by hand": "for at in torch.randperm(24).split(4):\n    batch = rows[at, :4], rows[at, 4:]",
    "try": """\
i = 0
while i < 5:
    i += 1
    try:
        batch = next(running)
    except StopIteration:
        running = iter(loader)
        batch = next(running)""",
}
EPOCHS = {
    "for": "for epoch in range(3):",
    "from a variable": "for epoch in range(epoch, epoch + 3):",
    "while": "last = epoch + 3\nwhile epoch < last:\n    epoch += 1",
    "tqdm": "for epoch in tqdm(range(3)):",
    "count": "for epoch in itertools.count():\n    if epoch == 3:\n        break",
}
SCHEDULES = {
    "none": "",
    "OneCycleLR": "OneCycleLR(opt, 0.05, total_steps=40, cycle_momentum=False)",
    "LambdaLR": "LambdaLR(opt, lambda step: min(1, (step + 1) / 5))",
    "CosineAnnealingLR": "CosineAnnealingLR(opt, 20)",
    "ReduceLROnPlateau": "ReduceLROnPlateau(opt, patience=0)",
}
COUNTERS = {
    "variable": ("n = 0", "n += 1"),
    "closure": ("tick, n = make_counter(), 0", "n = tick()"),
    "class": ("Clock.ticks = n = 0", "Clock.ticks += 1\nn = Clock.ticks"),
    "iterator": ("ticks, n = itertools.count(1), 0", "n = next(ticks)"),
}
NO_OFTEN = (False, False, True)
# Each choice's first value is its plainest. One that is listed again is the likelier.
CHOICES = {
    "wrapper": ("plain", "ddp", "ddp", "fsdp"),
    "built in": ("set-up", "plain cell", "job"),
    "loop in": ("cell", "function", "method", "module"),
    "step in": ("loop", "loop", "function"),
    "runs": ("once", "once", "once", "twice", "sweep"),
    "epochs": tuple(EPOCHS),
    "pass": tuple(PASSES),
    "around": ("nothing", "nothing", "autocast", "log", "finally"),
    "data": ("tensors", "Augmented", "Stream", "Listed"),
    "order": ("fixed", "shuffle", "generator", "sampler"),
    "workers": ("none",) * 4 + ("two", "persistent"),
    "stateful": (False,) * 7 + (True,),
    "optimiser": ("SGD", "AdamW", "RMSprop"),
    "second": (None, None, "after", "in a loop"),
    "schedule": tuple(SCHEDULES),
    "counter": tuple(COUNTERS),
    "average": (None, None, "data", "copy"),
    "thaw": (None, None, None, "requires_grad", "add_param_group"),
    "metric": (False,) * 24 + (True,),  # Each new rank takes seconds to import it.
    "marks": (False,) * 7 + (True,),
    "scaler": (False,) * 5 + (True,),
    **dict.fromkeys(("norm", "dropout", "accumulate", "evaluate", "noise", "clip"), NO_OFTEN),
}


@dataclass(frozen=True)
class Program:
    """A notebook. Its last cell is the job, which leaves a dict in `result`."""

    module: str  # The text of a module of the user's.
    set_up: str
    plain: str
    job: str
    names: list[str]  # What its set-up makes that changes, for an nbdist that must be told.

    def __str__(self):
        parts = zip(("module", "set-up", "cell", "job"), list(vars(self).values()), strict=False)
        return "\n".join(f"# ---- {kind}\n{text}" for kind, text in parts if text)


def choose(seed):
    dice = random.Random(seed)
    return {name: dice.choice(values) for name, values in CHOICES.items()}


def write(choices, module):
    """Give the program for these choices. `module` is the name that its own module will have."""
    c = _consistent(choices)
    build, names = _build(c)
    loop = _loop(c)
    shown = [n for n in names if n in _RESULTS]
    loop += f"\nresult = dict({', '.join(f'{n}={n}' for n in shown)})"
    given = ", ".join(["saw", "device", "rank", *names])
    function, call = "", loop
    if c["runs"] == "sweep":
        function = _block("def trial(saw, device, rank, rate):", build, loop, "return result")
        call = "result = {rate: trial(saw, device, rank, rate) for rate in (0.01, 0.02)}"
        build, names = "", []
    elif c["loop in"] == "method":
        unpack = f"{given} = self.parts"
        init = "def __init__(self, *parts):\n    self.parts = parts"
        function = _block(
            "class Trainer:", init, _block("def fit(self):", unpack, loop, "return result")
        )
        call = f"result = Trainer({given}).fit()"
    elif c["loop in"] != "cell":
        function = _block(f"def train({given}):", loop, "return result")
        call = f"result = train({given})"
    used = f"{build}\n{function}\n{call}"
    definitions = [text for name, text in DEFINITIONS.items() if re.search(rf"\b{name}[(.]", used)]
    head, text = _lines(IMPORTS, *definitions, function), ""
    if c["loop in"] == "module":
        head, text = f"from {module} import *", head
    head = _lines(head, "saw = witness.Witness(FOLDER, PAUSE)", "rate = 0.01", build)
    change, job = "scale = 1.5" if build else "", f"{call}\nsaw.finish()"
    match c["built in"]:
        case "set-up":
            return Program(text, head, change, job, [n for n in names if n in _NAMED] or ["rate"])
        case "plain cell":
            return Program(text, "", _lines(head, change), job, [])
    return Program(text, "", "", _lines(head, change, job), [])


_RESULTS = {"model", "opt", "opt2", "schedule", "scaler", "average", "history", "dice", "n"}
_NAMED = _RESULTS - {"dice"} | {"epoch", "scale", "metric"}


def _consistent(choices):
    c = dict(choices)
    if c["data"] == "Stream":
        c["order"] = "fixed"
    if c["thaw"] == "add_param_group" and c["schedule"] != "none":  # torch's would raise.
        c["thaw"] = "requires_grad"
    if c["wrapper"] == "fsdp":
        c["scaler"], c["average"] = False, c["average"] and "data"
    if c["runs"] == "sweep" and c["loop in"] != "module":
        c["loop in"] = "function"
    return c


def _build(c):
    """Give the code that makes what the loop needs, and the names that it binds."""
    norm = "nn.BatchNorm1d" if c["norm"] else "nn.Identity"
    own = "net.last.weight" if c["second"] else "*net.last.parameters()"
    weights = f"[{own}, *net.middle.parameters(){', *early' * (c['thaw'] != 'add_param_group')}]"
    momentum = ", momentum=0.9" * (c["optimiser"] != "AdamW")
    data = "TensorDataset(rows[:, :4], rows[:, 4:])"
    options = {
        "fixed": "",
        "shuffle": ", shuffle=True",
        "generator": ", shuffle=True, generator=torch.Generator().manual_seed(rank)",
        "sampler": ", sampler=DistributedSampler(data)",
    }[c["order"]] + {
        "none": "",
        "two": ", num_workers=2",
        "persistent": ", num_workers=2, persistent_workers=True",
    }[c["workers"]]
    code = _lines(
        "torch.manual_seed(0)",
        f"model = net = Net({norm}, {0.2 * c['dropout']}).to(device)",
        c["average"] == "copy" and "average = copy.deepcopy(net).requires_grad_(False)",
        c["thaw"] and "net.first.requires_grad_(False)",
        c["wrapper"] == "ddp" and "model = nn.parallel.DistributedDataParallel(net)",
        c["wrapper"] == "fsdp" and "fully_shard(net.last)\nfully_shard(net)",
        "weights, early = list(net.parameters()), list(net.first.parameters())",
        c["average"] == "data" and "average = [each.detach().clone() for each in weights]",
        f"opt = torch.optim.{c['optimiser']}({weights}, rate{momentum})",
        c["second"] and "opt2 = torch.optim.Adam([net.last.bias], rate)",
        c["schedule"] != "none"
        and f"schedule = torch.optim.lr_scheduler.{SCHEDULES[c['schedule']]}",
        c["scaler"] and "scaler = torch.amp.GradScaler(device.type, 4.0, growth_interval=3)",
        c["metric"] and "metric = torchmetrics.MeanMetric(sync_on_compute=False).to(device)",
        "torch.manual_seed(1 + rank), random.seed(rank), np.random.seed(rank)",
        f"rows = torch.randn({48 if c['order'] == 'sampler' else 24}, 5)",
        f"data = {data if c['data'] == 'tensors' else c['data'] + '(rows)'}",
        f"loader = {'Stateful' * c['stateful']}DataLoader(data, 4{options})",
        f"held_out = DataLoader({data}, 4, shuffle=True)",
        c["pass"] in ("cycle", "next") and "endless = cycle(loader)",
        c["pass"] == "try" and "running = iter(loader)",
        c["pass"] == "log_every" and "meters = Meters()",
        c["noise"] and "dice = torch.Generator().manual_seed(rank)",
        c["noise"] and "rng = np.random.default_rng(rank)",
        COUNTERS[c["counter"]][0],
        "history, epoch, scale = [], 0, 1.0",
    )
    targets = re.findall(r"^((?:[\w., ]+ = )+)", code, re.MULTILINE)
    names = [name for each in targets for name in re.split(r"[, =]+", each) if name.isidentifier()]
    return code, list(dict.fromkeys([*names, "rate"]))


def _loop(c):
    backward = "scaler.scale(loss).backward()" if c["scaler"] else "loss.backward()"
    forward = _lines(
        "x, y = (each.to(device) for each in batch)",
        c["noise"] and "x = x + 0.1 * torch.randn(4, generator=dice).to(device) * rng.random()",
        "loss = scale * nn.functional.mse_loss(model(x).float(), y)",
        backward,
    )
    if c["step in"] == "function":
        forward = _lines(_block("def learn(batch):", forward, "return loss"), "loss = learn(batch)")
    optimisers = ["opt", "opt2"] if c["second"] else ["opt"]
    step = "scaler.step({})" if c["scaler"] else "{}.step()"
    steps = [step.format(each) for each in optimisers]
    if c["second"] == "in a loop":
        steps = [_block("for each in (opt, opt2):", step.format("each"))]
    averaged = "average.parameters()" if c["average"] == "copy" else "average"
    thaw = _lines(
        "for weight in early:\n    weight.requires_grad_(True)",
        c["thaw"] == "add_param_group" and "opt.add_param_group({'params': early, 'lr': 0.003})",
    )
    update = _lines(
        c["clip"] and "nn.utils.clip_grad_norm_(weights, 1.0)",
        "saw('begin', rate, n)",
        *steps,
        c["marks"] and "nbdist.safe_point()",
        "saw('done', rate, n)",
        c["scaler"] and "scaler.update()",
        "model.zero_grad()",
        c["schedule"] not in ("none", "ReduceLROnPlateau") and "schedule.step()",
        c["average"]
        and f"for mean, weight in zip({averaged}, weights):\n    mean.data.lerp_(weight.data, 0.1)",
        c["thaw"] and _block("if n == 6:", thaw),
    )
    body = _lines(
        COUNTERS[c["counter"]][1],
        forward,
        "history.append(loss.item())",
        c["metric"] and "metric.update(loss.detach())",
        c["pass"] == "log_every" and "meters.windows['loss'].append(loss.item())",
        _block("if n % 2 == 0:", update) if c["accumulate"] else update,
    )
    evaluate = _block(
        "model.eval()\nwith torch.no_grad():",
        "history.append(sum(model(x.to(device)).sum().item() for x, _ in held_out))",
    )
    epoch = _lines(
        c["order"] == "sampler" and "loader.sampler.set_epoch(epoch)",
        "model.train()",
        _block(PASSES[c["pass"]], body),
        c["evaluate"] and evaluate,
        c["schedule"] == "ReduceLROnPlateau" and "schedule.step(history[-1])",
        c["metric"] and "history.append(metric.compute())\nmetric.reset()",
        c["pass"] == "log_every" and "history.append((meters.seen, [*meters.windows['loss']]))",
        c["around"] == "log" and "print(epoch, history[-1], file=log)",
        "saw('epoch', rate, n)",
    )
    loop = _block(EPOCHS[c["epochs"]], epoch)
    if c["runs"] == "twice":
        loop = _lines(loop, "scale /= 2", loop)
    match c["around"]:
        case "autocast":  # Its cache would keep the first step's weights to the end.
            return _block("with torch.autocast(device.type, cache_enabled=False):", loop)
        case "log":
            opened = _block("with open(f'{saw.folder}/log{rank}', 'w') as log:", loop)
            return f"{opened}\nwith open(log.name) as log:\n    history.append(log.read())"
        case "finally":
            return _lines(_block("try:", loop), "finally:\n    history.append('over')")
    return loop


def _lines(*lines):
    return "\n".join(line for line in lines if line)


def _block(head, *body):
    return f"{head}\n{indent(_lines(*body), '    ')}"
