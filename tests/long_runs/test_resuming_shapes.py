"""More of what training code holds, each through a death."""

import pytest

from tests.long_runs import resuming

ADAM = "opt = torch.optim.Adam(model.parameters(), 0.01)\n"
LOOP = "result = [learn(model, opt, *draw(4)[:]) for _ in range(20)], model"
LAYERS = """
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.utils.parametrizations import spectral_norm, weight_norm
class Double(torch.autograd.Function):
    forward = staticmethod(lambda context, x: 2 * x)
    backward = staticmethod(lambda context, gradient: 3 * gradient)
class Recurrent(nn.LSTM):
    def forward(self, x):
        return Double.apply(super().forward(x)[0])
layers = [wrap(nn.Linear(4, 4)) for wrap in (weight_norm, spectral_norm, checkpoint_wrapper)]
layers.append(torch.jit.script(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))))
model = nn.Sequential(*layers, Recurrent(4, 4), nn.LazyLinear(1))
"""
LOGS = """
import concurrent.futures, contextlib, csv, logging, tempfile
from matplotlib.figure import Figure
from tqdm.notebook import trange
logging.basicConfig(filename=f"{FOLDER}/log{rank}", filemode="w", level="INFO", force=True)
table = csv.DictWriter(file := open(f"{FOLDER}/table{rank}", "w", newline=""), ["step"])
pool, scratch = concurrent.futures.ThreadPoolExecutor(1), tempfile.TemporaryDirectory()
axes, scaler = Figure().subplots(), torch.amp.GradScaler("cpu", growth_interval=3)
@contextlib.contextmanager
def announced():
    yield
    logging.info("done")
with announced(), contextlib.redirect_stdout(open(f"{FOLDER}/out{rank}", "w")) as out:
    for step in trange(20):
        opt.zero_grad()
        scaler.scale(loss := model(draw(4)[:][0]).square().mean()).backward()
        scaler.step(opt), scaler.update(), tick()
        logging.info(loss.item()), table.writerow({"step": step}), print(step), axes.plot([step])
        future = pool.submit(abs, step)
        open(f"{scratch.name}/touched", "w").close()
file.close(), out.close(), scratch.cleanup()
texts = [open(f"{FOLDER}/{name}{rank}").read() for name in ("log", "table", "out")]
result = model, scaler.get_scale(), texts, len(axes.lines), future.result()
"""
SPAWNED = """
class Noise(torch.utils.data.Dataset):
    def __len__(self):
        return 40
    def __getitem__(self, index):
        return torch.randn(4), torch.ones(1)
model, loader = network(), DataLoader(Noise(), 2, num_workers=1, multiprocessing_context="spawn")
"""
PIPELINE = """
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
model = nn.Linear(4, 4)
schedule = Schedule1F1B(PipelineStage(model, rank, 2, device), 2, nn.functional.mse_loss)
"""
STAGES = """
for step in range(20):
    schedule.step(target=torch.randn(4, 4)) if rank else schedule.step(torch.randn(4, 4))
    opt.step(), opt.zero_grad(), tick()
result = [model]
"""
SCRIPT = '''
open(f"{FOLDER}/train.py", "w").write("""
class Net(nn.Linear): pass
def main():
    model = DDP(Net(4, 1))
    opt = torch.optim.Adam(model.parameters())
    return [learn(model, opt, torch.randn(4, 4), torch.ones(1)) for _ in range(20)], model
if __name__ == "__main__":
    result = main()
""")
'''
BY_HAND = """
for step in range(20):
    (weight * torch.randn(4)).square().sum().backward()
    with torch.no_grad():
        weight -= 0.1 * weight.grad
    weight.grad = None
    tick()
result = [weight]
"""
BARS = """
import warnings
from tqdm.auto import tqdm
warnings.filterwarnings("ignore", "mine")
result = [model]
for epoch in range(3):
    for x, y in (bar := tqdm(loader)):
        result.append(learn(model, opt, x, y))
        schedule.step()
result.append(any(each[1] and each[1].pattern == "mine" for each in warnings.filters))
"""
INHERITED_STEP = """
from torchdata.stateful_dataloader import StatefulDataLoader
model, loader = DDP(network()), StatefulDataLoader(draw(32), 4, shuffle=True)
torch.optim.Adam(model.parameters())
schedule = torch.optim.lr_scheduler.StepLR(opt := torch.optim.AdamW(model.parameters()), 5)
"""
SHAPES = {
    "bars": (INHERITED_STEP, BARS),
    "layers": (LAYERS + ADAM, LOOP),
    "logs": (f"import matplotlib.figure\nmodel = network()\n{ADAM}", LOGS),
    "spawned workers": (SPAWNED + ADAM, "result = [learn(model, opt, *b) for b in loader], model"),
    "pipeline": (PIPELINE + ADAM, STAGES),
    "script": (SCRIPT, "%run -i {FOLDER}/train.py"),
    "inductor": (f"model = network()\nmodel.compile()\n{ADAM}", LOOP),
    "by hand": ("weight = torch.randn(4, requires_grad=True)", BY_HAND),
}
IN_CI = ("bars", "logs")


@pytest.mark.slow
@pytest.mark.timeout(300)
@pytest.mark.long_if(when=lambda shape: shape not in IN_CI)
@pytest.mark.parametrize("shape", SHAPES)
def test_it_ends_with_the_same_bits(start, tmp_path, shape):
    resuming.check(start(), tmp_path, *SHAPES[shape], deaths=[13])
