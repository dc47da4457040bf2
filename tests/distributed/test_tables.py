"""Sharded tables, beside one process with all the samples."""

import copy
import gc
import io
import weakref
from functools import cache, partial

import pytest
import safetensors.torch
import torch
from lookups import (
    ROWS,
    WIDTH,
    Net,
    adagrad,
    adamw,
    bare,
    batch,
    embedding,
    loss_of,
    momentum,
    sgd,
    sparse_adam,
    tied_in_forward,
    train,
)
from ranks import on_ranks, rank, size
from tiles import assert_close, float64
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import snugfit
from snugfit.distributed import full_state_dict, gather, no_sync, parallelize
from snugfit.distributed.group import messages
from snugfit.distributed.parallel import pieces
from snugfit.distributed.parallel.shards import has_shards
from snugfit.distributed.parallel.state import parallel_state_of
from snugfit.errors import UnsupportedError


def bag(mode, **options):
    def read(net, ids):
        offsets = torch.arange(len(ids) + options.get("include_last_offset", 0)) * 4
        weights = net.scale * (ids.flatten() % 3) if mode == "sum" else None
        return net.table(ids.flatten().int(), offsets.int(), weights)

    table = nn.EmbeddingBag(ROWS, WIDTH, mode=mode, **options)
    return Net(read, table=table, scale=nn.Parameter(torch.ones(())))


def two_tables():
    def read(net, ids):
        first = net.table(ids[:, :2]).mul_(2).sum(1) * net.table(ids[:, 1])
        if not len(ids):  # this rank makes fewer lookups
            return first
        return first + net.other(ids) + net.frozen(ids[:, 2])

    table, other = nn.Embedding(ROWS, WIDTH), nn.EmbeddingBag(ROWS, WIDTH, sparse=True)
    frozen = nn.Embedding.from_pretrained(torch.randn(ROWS, WIDTH))
    return Net(read, table=table, other=other, frozen=frozen)


def tied_by_parameter():
    read = lambda net, ids: net.out(net.table(ids).sum(1))[:, :WIDTH] / 9  # noqa: E731
    net = Net(read, table=nn.Embedding(ROWS, WIDTH), out=nn.Linear(WIDTH, ROWS))
    net.out.weight = net.table.weight
    return net


def tied_later_on_one_rank(net, ids):
    net.calls = getattr(net, "calls", 0) + 1
    hidden, is_chosen = net.table(ids).sum(1), ids[:, 1] == ROWS - 1
    if net.calls > 2 and is_chosen.any():
        return hidden + F.linear(hidden, net.table.weight)[:, :WIDTH] * is_chosen[:, None] / 9
    return hidden


def with_table(read, **options):
    return Net(read, table=nn.Embedding(ROWS, WIDTH, **options))


def replayed(is_reentrant):
    def read(net, ids):
        part = lambda scale: net.table(ids).sum(1) * scale  # noqa: E731
        return checkpoint(part, net.head.bias.exp(), use_reentrant=is_reentrant)

    return with_table(read)


def plain_sgd(model):
    return [torch.optim.SGD(model.parameters(), 0.1)]


class Lars(torch.optim.Optimizer):
    """Each row's step depends on all rows."""

    def step(self):
        for weight in self.param_groups[0]["params"]:
            weight.data -= 0.01 * weight.grad * (weight.data.norm() / weight.grad.norm())


def accumulating(model, optimizer):
    for step in range(5):
        if step == 2:
            with no_sync(model):
                loss_of(model, 99).backward()
            optimizer.zero_grad()
        with no_sync(model):
            loss_of(model, step + 20).backward()
        loss_of(model, step + 40).backward()
        (loss_of(model, step) + loss_of(model, step + 60)).backward()
        optimizer.step()
        optimizer.zero_grad(set_to_none=step % 2 == 0)


def clipping(model, optimizer):
    norms = []
    for step, (order, foreach) in enumerate([(2, None), (2, True), (1, False), ("inf", None)]):
        loss_of(model, step).backward()
        if step == 2:  # which makes the gradient dense
            norms.append(model.table.weight.grad.data.norm(2))
        norms.append(nn.utils.clip_grad_norm_(model.parameters(), 0.01, order, foreach=foreach))
        optimizer.step()
        optimizer.zero_grad()
    return norms


def scaling(model, optimizer):
    """Only one row's gradient overflows, so only one rank can see that."""
    scaler = torch.amp.GradScaler("cpu", 4.0)
    for step in range(5):
        loss = loss_of(model, step)
        if step == 2 and rank() == 0:
            loss = loss + (model.table(torch.tensor([1])) * torch.inf).sum()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    assert scaler.get_scale() == 2


def penalised(model, optimizer):
    for step in range(5):
        penalty = model.table.weight.square().mean() if step > 1 else 0
        (loss_of(model, step) + penalty).backward(inputs=[*model.parameters()])
        optimizer.step()
        optimizer.zero_grad()


SHARDED = {
    "SGD": (embedding, sgd),
    "AdamW, padding": (partial(embedding, padding_idx=3), adamw),
    "Adagrad": (embedding, adagrad),
    "sparse, Adagrad": (partial(embedding, sparse=True), adagrad),
    "sparse, momentum": (partial(embedding, sparse=True), momentum),
    "SparseAdam, padding": (partial(embedding, sparse=True, padding_idx=-1), sparse_adam),
    "max_norm": (partial(embedding, max_norm=2.5, norm_type=3), sgd),
    "weighted bags": (partial(bag, "sum", sparse=True, include_last_offset=True), adagrad),
    "mean of bags": (partial(bag, "mean", padding_idx=2), adamw),
    "max of bags": (partial(bag, "max"), sgd),
    "F.embedding": (
        partial(bare, lambda n, i: F.embedding(i, n.table, sparse=True).sum(1)),
        momentum,
    ),
    "index": (partial(bare, lambda n, i: n.table[i * 7 % len(n.table) - 9].sum(1)), sgd),
    "index_select": (partial(bare, lambda n, i: n.table.index_select(0, i[:, 1])), adagrad),
    "two tables, one used twice": (two_tables, momentum),
    "accumulation": (embedding, adamw, accumulating),
    "sparse accumulation": (partial(embedding, sparse=True), adagrad, accumulating),
    "clipping": (embedding, adagrad, clipping),
    "GradScaler": (embedding, plain_sgd, scaling),
    "sparse GradScaler": (partial(embedding, sparse=True), momentum, scaling),
}
DENSE = {
    "tied by its parameter": (tied_by_parameter, adamw),
    "tied in forward": (partial(with_table, tied_in_forward), adagrad),
    "tied later": (partial(with_table, tied_later_on_one_rank), adamw),
    "tied in accumulation": (partial(with_table, tied_later_on_one_rank), sgd, accumulating),
    "sparse, then tied": (partial(with_table, tied_later_on_one_rank, sparse=True), adagrad),
    "in the loss": (embedding, sgd, penalised),
    "checkpoint": (partial(replayed, False), sgd),
    "reentrant checkpoint": (partial(replayed, True), sgd),
    "Adafactor": (embedding, lambda model: [torch.optim.Adafactor(model.parameters())]),
    "small": (lambda: Net(lambda n, i: n.table(i % 99).sum(1), table=nn.Embedding(99, WIDTH)), sgd),
    "LARS": (embedding, lambda model: [Lars(model.parameters(), {})]),
}
CASES = SHARDED | DENSE


def trained(name):
    build, optimizers, loop = (*CASES[name], train)[:3]
    with float64(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(pieces, "PIECE", 300_000)
        torch.manual_seed(rank())
        model = parallelize(build(), partitions=size())
        notes = loop(model, *optimizers(model))
        return full_state_dict(model), notes, max(len(p) for p in model.parameters() if p.dim())


alone = cache(trained)


def all_trained(names):
    return {name: trained(name) for name in names}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ranks", "names"), [(2, [*CASES][::2]), (3, [*CASES][1::2]), (4, [*SHARDED][:6])]
)
def test_the_weights_are_those_of_one_process(ranks, names, subtests):
    results = on_ranks(ranks, all_trained, names)
    for name in names:
        with subtests.test(name):
            *expected, rows = alone(name)
            for number, result in enumerate(results):
                assert_close(result[name][:2], expected)
                share = len(range(number, ROWS, ranks))
                assert result[name][2] == (share if name in SHARDED else rows)


def pair(build=embedding):
    torch.manual_seed(0)
    model = build()
    return copy.deepcopy(model), parallelize(model)


def evaluates_unevenly():
    plain, model = pair()
    batches = [batch(2 * step) for step in range(3 * rank())]
    with torch.inference_mode(), parallel_state_of(model).evaluating():
        assert_close([*map(model, batches)], [*map(plain, batches)], 0)
    with torch.no_grad():
        found = gather([model(ids) for ids in batches])
        assert_close(found, gather([plain(ids) for ids in batches]), 0)
        assert_close(model.table.weight[[5, -1]], plain.table.weight[[5, -1]], 0)
        assert has_shards(model)
        query = torch.randn(WIDTH)
        assert_close(query @ model.table.weight.T, query @ plain.table.weight.T, 0)


def refuses_ids_outside_the_table():
    plain, model = pair()
    for wrong in ROWS, -1:
        with pytest.raises(IndexError, match=rf"id {wrong} is outside the table 'table.weight'"):
            model(torch.tensor([[1, wrong if rank() else 2]]))
    assert_close(model(batch(0)), plain(batch(0)), 0)


def takes_whole_tables_and_only_its_own_shard():
    plain, model = pair()
    assert_close(copy.deepcopy(model).state_dict(), plain.state_dict(), 0)
    nn.init.normal_(plain.table.weight)
    model.load_state_dict(plain.state_dict())
    model.load_state_dict(model.state_dict())
    torch.save(model.state_dict(), file := io.BytesIO())
    assert_close(torch.load(io.BytesIO(file.getvalue())), plain.state_dict(), 0)
    torch.save(copy.deepcopy(model.state_dict()), file := io.BytesIO())
    others = torch.load(io.BytesIO(gather(file.getvalue())[1 - rank()]))
    with pytest.raises(RuntimeError, match=f"table.weight has only the rows of rank {1 - rank()}"):
        model.load_state_dict(others)
    assert_close(full_state_dict(model), plain.state_dict(), 0)


def saves_whole_tables_from_one_rank():
    plain, model = pair()
    if rank() == 0:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(pieces, "PIECE", 100_000)
            torch.save(model.state_dict(), file := io.BytesIO())
        assert_close(torch.load(io.BytesIO(file.getvalue())), plain.state_dict(), 0)
        exported = safetensors.torch.load(safetensors.torch.save(model.state_dict()))
        assert_close({key: exported[key] for key in plain.state_dict()}, plain.state_dict(), 0)
    assert_close(model(batch(0)), plain(batch(0)), 0)
    gather(None)
    assert has_shards(model)


def draws_and_reduces_as_one_process():
    plain, model = pair()
    for fill in nn.init.xavier_uniform_, nn.init.normal_, nn.init.kaiming_uniform_:
        for each in plain, model:
            torch.manual_seed(1)
            fill(each.table.weight)
        assert_close(full_state_dict(model), plain.state_dict(), 0)
    with torch.no_grad():
        assert_close(gather(model.table.weight.norm(dim=1)), plain.table.weight.norm(dim=1))
        assert has_shards(model)
        assert_close(model.table.weight.norm(), plain.table.weight.norm(), 0)


def refuses_what_would_be_wrong(folder):
    _, model = pair()
    with pytest.raises(UnsupportedError, match=r"'table\.weight' cannot be pickled"):
        torch.save(model.table, io.BytesIO())
    with pytest.raises(UnsupportedError, match=r"table\.weight.*snugfit\.distributed\.save"):
        snugfit.save(model, folder)
    with pytest.raises(UnsupportedError, match=r"autograd\.grad.*'table\.weight'"):
        torch.autograd.grad(loss_of(model, 0), [*model.parameters()])


def leaves_dense_what_counts_over_the_batch():
    assert not has_shards(parallelize(embedding(scale_grad_by_freq=True)))
    _, model = pair(partial(bare, lambda n, i: F.embedding(i[:, 0], n.table, None, None, 2, True)))
    assert has_shards(model)
    model(batch(0))
    assert not has_shards(model)


def sends_each_row_once():
    _, model = pair()
    ids, sent, start = torch.tensor([[0, 1, 1, 2], [2, 3, 3, 5]]), [], messages._start_batch

    def counted(group, posted):
        sent.extend(raw.nbytes for comes, _, raw in posted if not comes)
        return start(group, posted)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(messages, "_start_batch", counted)
        (model(ids).sum() + model(ids[:0]).sum()).backward()
    theirs, row = (2 if rank() else 3), WIDTH * 4
    counts = 3 * 8
    assert sum(sent) == counts + (5 - theirs) * row + theirs * (8 + 8 + row)


def makes_a_dense_gradient_only_for_those_who_need_it():
    plain, model = pair()
    for each in plain, model:
        each(torch.tensor([[2, 3, 3, 4]])).sum().backward()
        nn.utils.clip_grad_norm_(each.parameters(), 0.1)
        for optimizer in *plain_sgd(each), *adagrad(each):
            optimizer.step()
    with torch._C.DisableTorchFunction():
        assert model.table.weight.grad.is_sparse
    assert_close(model.table.weight.grad, plain.table.weight.grad[rank() :: 2], 1e-7)


def lets_a_model_be_collected():
    _, model = pair()
    loss_of(model, 0).backward()
    gather(None)
    shard = weakref.ref(model.table.weight)
    del model
    gc.collect()
    assert shard() is None


def in_one_job(folder):
    evaluates_unevenly()
    refuses_ids_outside_the_table()
    takes_whole_tables_and_only_its_own_shard()
    saves_whole_tables_from_one_rank()
    draws_and_reduces_as_one_process()
    refuses_what_would_be_wrong(folder)
    leaves_dense_what_counts_over_the_batch()
    sends_each_row_once()
    makes_a_dense_gradient_only_for_those_who_need_it()
    lets_a_model_be_collected()


def test_evaluation_traffic_state_dicts_and_bad_input(tmp_path):
    on_ranks(2, in_one_job, tmp_path)
