"""Safe points in loops that are compiled, or that belong to a library."""

import re

import pytest

from tests.faults.test_safe_points import stop_soon

pytestmark = pytest.mark.slow

MODEL = """import torch._dynamo.testing
from torch import nn
torch.manual_seed(0)
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 1)
    def forward(self, x):
        return {"loss": self.layer(x).square().mean()}
data = [{"x": row} for row in torch.randn(40, 4)]
"""
COMPILED = {
    "model": "model = torch.compile(model, backend=compiler)",
    "step": "train = torch.compile(train, backend=compiler)",
}
TRAINER = """import transformers
arguments = transformers.TrainingArguments(
    folder, max_steps=10**6, gradient_accumulation_steps=2, use_cpu=True, report_to=[],
    save_strategy="no", logging_strategy="no", disable_tqdm=True, per_device_train_batch_size=2,
)
trainer = transformers.Trainer(net := Net(), arguments, train_dataset=data)
counters = lambda: [trainer.state.global_step, trainer.lr_scheduler.last_epoch]
run = trainer.train"""
LIGHTNING = """import lightning
class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = Net()
    def training_step(self, batch):
        return self.net(**batch)["loss"]
    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters())
        self.schedule = torch.optim.lr_scheduler.StepLR(optimizer, 5)
        return [optimizer], [{"scheduler": self.schedule, "interval": "step"}]
trainer = lightning.Trainer(
    accelerator="cpu", strategy="ddp", devices=world_size, max_epochs=-1, logger=False,
    enable_checkpointing=False, enable_progress_bar=False, default_root_dir=folder,
)
net = Module()
counters = lambda: [trainer.global_step, net.schedule.last_epoch]
run = lambda: trainer.fit(net, torch.utils.data.DataLoader(data, 2))"""


def steps_in(message):
    return int(
        re.match(r"Stopped at a safe point, after step ([\d,]+) ", message)[1].replace(",", "")
    )


@pytest.mark.parametrize("what", COMPILED)
def test_nothing_is_compiled_again(ranks, what):
    cluster = ranks()
    cluster.run(f"""{MODEL}
torch._dynamo.reset()
model, compiler = nn.parallel.DistributedDataParallel(Net()), torch._dynamo.testing.CompileCounter()
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
def train():
    model(torch.ones(2, 4))["loss"].backward(); optimizer.step(); optimizer.zero_grad()
{COMPILED[what]}
for _ in range(4): train()
frames, done = compiler.frame_count, 0
torch.compiler.set_stance("fail_on_recompile");""")
    try:
        steps = steps_in(stop_soon(cluster, "while True:\n    train()\n    done += 1"))
        assert cluster.pull("done") == [steps] * 2
        cluster.run("train(); assert compiler.frame_count == frames > 0")
    finally:
        cluster.run("torch.compiler.set_stance('default'); del model, optimizer")


@pytest.mark.parametrize("library", [TRAINER, LIGHTNING], ids=["Trainer", "Lightning"])
def test_a_librarys_loop(ranks, tmp_path, library):
    cluster = ranks(fresh=True)
    cluster.push({"folder": str(tmp_path)})
    cluster.run(MODEL + library)
    steps = steps_in(stop_soon(cluster, "run()", calls=40))
    cluster.run("state = counters(), [p.tolist() for p in net.parameters()]")
    first, second = cluster.pull("state")
    assert first == second and first[0] == [steps, steps]
    cluster.run("import os; assert os.environ['WORLD_SIZE'] == '2'; dist.barrier()")
