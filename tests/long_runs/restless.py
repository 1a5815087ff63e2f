"""A model and a loader that change themselves whenever they are used, in every usual way."""

from tests.long_runs.support import IMPORTS

SET_UP = f"""{IMPORTS}
import copy, io
from torch.utils.data import DataLoader, Dataset, DistributedSampler, Sampler
from torch.nn.utils import parametrizations, spectral_norm

class Merging(nn.Linear):
    "Merges an adapter into its weight for evaluation, as loralib does."
    def __init__(self):
        super().__init__(6, 6)
        self.delta, self.merged = nn.Parameter(torch.randn(6, 6) / 9), False
    def train(self, mode=True):
        if mode == self.merged:
            self.weight.data += self.delta.data * (-1 if mode else 1)
            self.merged = not mode
        return super().train(mode)
    def forward(self, x):
        return super().forward(x) + (0 if self.merged else x @ self.delta.T)

class Restless(nn.Module):
    "Each pass changes a buffer, a counter, a list, a generator and an embedding."
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            spectral_norm(nn.Linear(6, 6)), nn.BatchNorm1d(6), nn.Dropout(0.2), Merging(),
            parametrizations.spectral_norm(nn.Linear(6, 6)),
        )
        self.table = nn.Embedding(50, 6, max_norm=1.0)
        self.register_buffer("mean", torch.zeros(6))
        self.calls, self.sizes, self.dice = 0, [], np.random.default_rng(0)
    def forward(self, x):
        self.calls += 1
        self.sizes.append(len(x))
        self.mean.data.lerp_(x.detach().mean(0), 0.1)
        x = x + self.table(torch.randint(50, (len(x),), device=x.device)) - self.mean
        return self.layers(x) * (1 + 1 / self.calls + 1 / sum(self.sizes) + self.dice.random())

class Noisy(Dataset):
    def __init__(self):
        self.rows, self.dice = torch.randn(24, 6), random.Random(rank)
    def __len__(self):
        return len(self.rows)
    def __getitem__(self, index):
        return self.rows[index] + self.dice.random() + torch.rand(())

class Rotating(Sampler):
    "It moves on by itself, and shuffles in place."
    def __init__(self):
        self.order, self.epoch = list(range(24)), 0
    def __iter__(self):
        self.epoch += 1
        random.Random(self.epoch).shuffle(self.order)
        yield from self.order

def build(wrap=DDP, **options):
    for seed in (torch.manual_seed, random.seed, np.random.seed):
        seed(0)
    model = wrap(Restless().to(device))
    torch.manual_seed(rank)
    return model, torch.optim.Adam(model.parameters(), 0.01), DataLoader(Noisy(), 4, **options)
"""
PROBE = "torch.ones(5, 6, device=device)"
