"""Programs that train under `fully_shard`. Each takes a function to call on its model."""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard

WIDTH, DEPTH, ROWS = 63, 4, 2048  # an odd width, so that shards are padded


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.dropout = nn.LayerNorm(width), nn.Dropout(0.1)
        self.up, self.down = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)

    def forward(self, x):
        return x + self.down(self.dropout(nn.functional.gelu(self.up(self.norm(x))).tanh()))


class Branching(Block):
    """It needs data in mid-call, and keeps a loss that it makes after its output."""

    def forward(self, x):
        hidden = self.up(self.norm(x)).tanh()
        output = x + self.down(hidden.sin() if hidden.sum() > 0 else hidden.cos())
        self.penalty = hidden.exp().square().mean()
        return output


class Model(nn.Module):
    def __init__(self, block=Block, width=WIDTH, depth=DEPTH):
        super().__init__()
        self.first, self.head = nn.Linear(8, width), nn.Linear(width, 8)
        self.blocks = nn.ModuleList(block(width) for _ in range(depth))

    def forward(self, x):
        x = self.first(x).sin()
        for block in self.blocks:
            x = block(x)
        return self.head(x.tanh()).clone()


def mesh_on(device):
    return dist.device_mesh.init_device_mesh(device, (dist.get_world_size(),))


def shard(model, device="cpu", **options):
    model.device = device
    for part in *model.blocks, model:
        fully_shard(part, **{"mesh": mesh_on(device)} | options)
    return model


def batch(model, rows=ROWS):
    return torch.randn(rows, 8, device=model.device)


def loss_of(model, rows=ROWS):
    loss = model(batch(model, rows)).cos().mean()
    return loss + sum(getattr(block, "penalty", 0) for block in model.blocks)


def backward(model):
    (loss := loss_of(model)).backward()
    return loss.detach()


def train(model, fit, step=backward, steps=2):
    optimizer = torch.optim.AdamW([it for it in model.parameters() if it.requires_grad], 1e-2)
    fit(model, optimizer=optimizer)
    torch.manual_seed(dist.get_rank())
    seen = []
    for _ in range(steps):
        seen.append(step(model))
        optimizer.step()
        optimizer.zero_grad()
    model.reshard()
    return seen, [weight.detach().to_local().clone() for weight in model.parameters()]


def defaults(fit, device):
    return train(shard(Model(), device), fit)


def never_resharded(fit, device):
    return train(shard(Model(), device, reshard_after_forward=False), fit)


def all_resharded(fit, device):
    return train(shard(Model(), device, reshard_after_forward=True), fit)


def mixed_precision(fit, device):
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    return train(shard(Model(), device, mp_policy=policy), fit)


def autocast(fit, device):
    def step(model):
        with torch.autocast(device, torch.bfloat16):
            loss = loss_of(model)
        loss.backward()
        return loss.detach()

    return train(shard(Model(), device), fit, step)


def accumulation(fit, device):
    def step(model):
        for is_last in False, False, True:
            model.set_requires_gradient_sync(is_last)
            backward(model)
        backward(model)
        return nn.utils.clip_grad_norm_(model.parameters(), 0.1).full_tensor()

    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    return train(shard(Model(), device, mp_policy=policy), fit, step)


def frozen(fit, device):
    """No gradient reaches the first block's input, so FSDP reduces that block last."""
    model = Model().requires_grad_(False)
    for block in model.blocks:
        block.up.requires_grad_(True)
    return train(shard(model, device), fit)


def branches(fit, device):
    return train(shard(Model(Branching), device), fit)


def prefetching(fit, device):
    blocks = (model := shard(Model(), device)).blocks
    for at, block in enumerate(blocks):
        block.set_modules_to_forward_prefetch(list(blocks[at + 1 : at + 3]))
        block.set_modules_to_backward_prefetch(list(blocks[max(0, at - 2) : at])[::-1])
    return train(model, fit)


def two_calls(fit, device):
    def step(model):
        first, second = loss_of(model, ROWS // 2), loss_of(model, ROWS // 2)
        (first + second).backward(retain_graph=True)
        first.backward()
        with torch.no_grad():
            loss = loss_of(model)
        model.reshard()  # or the root would miss the update
        return loss

    return train(shard(Model(), device), fit, step)


def checkpointed(fit, device):
    class Checkpointed(Block):
        def forward(self, x):
            return torch.utils.checkpoint.checkpoint(super().forward, x, use_reentrant=False)

    model = Model()
    model.blocks[1] = Checkpointed(WIDTH)
    return train(shard(model, device), fit)


def hidden_states(fit, device):
    """The blocks' outputs are changed in place, and some are returned."""

    class Residual(Model):
        def forward(self, x):
            x, states = self.first(x).sin(), []
            for at, block in enumerate(self.blocks):
                x = block(x if at else x * 1)
                states.append((x * 2).tanh().mean() if at % 2 else x)
                if at % 2:
                    x += block.norm.eps
            return self.head(x.tanh()).clone(), states

    def step(model):
        output, states = model(batch(model))
        sum(it.cos().mean() for it in (output, *states)).backward()
        return [it.detach() for it in states]

    return train(shard(Residual(), device), fit, step)


def fitted_first(fit, device):
    return train(shard(fit(Model().to(device)), device), lambda *_, **__: None)


def offloaded_shards(fit, device):
    policy = CPUOffloadPolicy(pin_memory=device != "cpu")
    return train(shard(Model(), device, offload_policy=policy), fit)


def listed(fit, device):
    """The first and last layers are one unit, as accelerate makes of tied embeddings."""
    model = Model()
    fully_shard([model.first, model.head], mesh=mesh_on(device), reshard_after_forward=False)
    return train(shard(model, device), fit)


def only_the_root(fit, device):
    (model := Model()).device = device
    return train(fully_shard(model, mesh=mesh_on(device), reshard_after_forward=True), fit, steps=4)


def compiled(fit, device):
    model = Model()
    for block in model.blocks:
        block.dropout.p = 0.0
        block.compile()
    return train(shard(model, device), fit)


def hybrid(fit, device):
    mesh = dist.device_mesh.init_device_mesh(device, (2, 2), mesh_dim_names=("copies", "shards"))
    return train(shard(Model(), device, mesh=mesh), fit)


def partly_resharded(fit, device):
    return train(shard(Model(width=64), device, reshard_after_forward=2), fit)


PROGRAMS = [  # for two ranks
    *(defaults, never_resharded, all_resharded, mixed_precision, autocast, accumulation, frozen),
    *(branches, prefetching, two_calls, checkpointed, hidden_states, fitted_first, only_the_root),
    *(offloaded_shards, listed),
]
