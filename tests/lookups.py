"""Small models with large tables, and their training on uneven shares of each batch."""

import torch
from heap import freeze_libraries
from ranks import rank, size
from torch import nn
from torch.nn import functional as F

ROWS, WIDTH, SAMPLES = 4099, 32, 24
if size() > 1:
    freeze_libraries()


class Net(nn.Module):
    """`read(self, ids)` gives `WIDTH` features for each sample."""

    def __init__(self, read, **parts):
        super().__init__()
        self.read, self.head = read, nn.Linear(WIDTH, 1)
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, ids):
        return self.head(self.read(self, ids).tanh())


def embedding(rows=ROWS, **options):
    return Net(lambda net, ids: net.table(ids).sum(1), table=nn.Embedding(rows, WIDTH, **options))


def bare(read):
    return Net(read, table=nn.Parameter(torch.randn(ROWS, WIDTH)))


def tied_in_forward(net, ids):
    hidden = net.table(ids).sum(1)
    return hidden + F.softmax(hidden @ net.table.weight.T, 1)[:, :WIDTH]


def batch(step, rows=ROWS):
    """Some ids are on all ranks, and in every second step one rank has no samples."""
    generator = torch.Generator().manual_seed(step)
    ids = torch.randint(rows, (SAMPLES, 4), generator=generator)
    ids[:, 0], ids[0, 1] = ids[:, 0] % 5, rows - 1
    owners = torch.randint(size(), (SAMPLES,), generator=generator)
    if step % 2:
        owners[owners == step // 2 % size()] = (step // 2 + 1) % size()
    return ids[owners == rank()]


def loss_of(model, step, rows=ROWS):
    """Its mean over the ranks is that over the samples."""
    return (model(batch(step, rows)) - 1).square().sum() * size() / SAMPLES


def train(model, *optimizers, steps=range(5), rows=ROWS):
    for step in steps:
        loss_of(model, step, rows).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()


def sgd(model):
    return [torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, weight_decay=0.01)]


def momentum(model):
    return [torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)]


def adagrad(model):
    return [torch.optim.Adagrad(model.parameters(), 0.1, initial_accumulator_value=0.1)]


def adamw(model):
    return [torch.optim.AdamW(model.parameters(), 0.01, foreach=True)]


def sparse_adam(model):
    tables = [p for name, p in model.named_parameters() if not name.startswith("head")]
    return [torch.optim.SparseAdam(tables, 0.01), torch.optim.Adam(model.head.parameters())]
