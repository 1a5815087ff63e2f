"""Loops in the shapes that other people write, right and wrong."""

import pytest

pytestmark = pytest.mark.slow

# As in pytorch/examples: all in a function, with workers, and a validation in each epoch.
EXAMPLE = """
def main(set_epoch, held_out):
    net = nn.Sequential(nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.Dropout(), nn.Flatten(),
                        nn.Linear(144, 3))
    net = DDP(net.to(memory_format=torch.channels_last))
    data = torch.utils.data.TensorDataset(torch.randn(96, 1, 8, 8), torch.randint(3, (96,)))
    train = DataLoader(data, 4, sampler=DistributedSampler(data), num_workers=1)
    rest = torch.utils.data.Subset(data, range(held_out))
    validation = DataLoader(rest, 4, sampler=DistributedSampler(rest, shuffle=False))
    optimizer, scaler = torch.optim.Adadelta(net.parameters()), torch.amp.GradScaler("cpu")
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    for epoch in range(2):
        if set_epoch:
            train.sampler.set_epoch(epoch)
        for images, target in train:
            with torch.autocast("cpu"):
                loss = F.cross_entropy(net(images), target)
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
        with torch.no_grad():
            hits = torch.cat([net(x).argmax(1) == y for x, y in validation])
        dist.all_reduce(torch.tensor([hits.sum(), len(hits)]))
        schedule.step()
"""
TRAINER = """import transformers
config = transformers.GPT2Config(vocab_size=50, n_positions=8, n_embd=8, n_layer=1, n_head=2)
rows = [{"input_ids": row, "labels": row} for row in torch.randint(50, (41, 8))]
arguments = transformers.TrainingArguments(
    "out", per_device_train_batch_size=2, gradient_accumulation_steps=2, num_train_epochs=2,
    eval_strategy="epoch", save_strategy="no", report_to=[], gradient_checkpointing=True,
    disable_tqdm=True, use_cpu=True)
model = transformers.GPT2LMHeadModel(config)
transformers.Trainer(model, arguments, train_dataset=rows, eval_dataset=rows[:7]).train();"""
ACCELERATE = """from accelerate import Accelerator
from accelerate.local_sgd import LocalSGD
accelerator, model = Accelerator(cpu=True), build(nn.Dropout())
model, optimizer = accelerator.prepare(model, sgd(model))
loader = DataLoader(dataset, 2)
"""
LOCAL_SGD = """loader = accelerator.prepare(loader)
with LocalSGD(accelerator, model, local_sgd_steps=10) as local:
    for x in loader:
        step(optimizer, model(x))
        local.step()"""
LIGHTNING = """import lightning
class Lesson(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = build(nn.Dropout())
    def training_step(self, x):
        self.log("loss", loss := self.model(x).square().mean(), sync_dist=True)
        return loss
    def validation_step(self, x):
        self.log("error", self.model(x).abs().mean(), sync_dist=True)
    def configure_optimizers(self):
        return sgd(self)
def fit(**options):
    lightning.seed_everything(0, verbose=False)
    trainer = lightning.Trainer(
        accelerator="cpu", devices=2, strategy="ddp", max_epochs=2, accumulate_grad_batches=2,
        logger=False, enable_checkpointing=False, enable_progress_bar=False, **options)
    trainer.fit(Lesson(), DataLoader(dataset[:47], 4, shuffle=True), DataLoader(dataset[:8], 2))
"""


@pytest.fixture(scope="module", autouse=True)
def fresh_ranks_afterwards(ranks):
    """These frameworks keep global state."""
    yield
    ranks(2, fresh=True)


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def headlines(warnings):
    return [each.partition("\n")[0] for each in warnings]


def test_a_script_like_torchs_examples(warned):
    assert warned(f"{EXAMPLE}main(True, 10)") == []
    # Only rank 1 has a padded sample, and two ranks' observations may arrive in either order.
    assert set(headlines(warned(f"{EXAMPLE}main(False, 11)"))) == {
        "This evaluation counts 1 sample twice.",
        "The sampler gives each epoch the same order.",
    }


def test_trainer(warned):
    assert warned(TRAINER) == []


def test_accelerate(warned):
    assert warned(ACCELERATE + LOCAL_SGD) == []
    (warning,) = warned(f"{ACCELERATE}for x in loader:\n    step(optimizer, model(x))")
    assert warning.startswith("The same batch")


def test_lightning(warned):
    assert warned(f"{LIGHTNING}fit()") == []
    (warning,) = warned(f"{LIGHTNING}fit(use_distributed_sampler=False)")
    assert warning.startswith("The same batch")
