"""Ops of other libraries, whose kernels snugfit cannot see into."""

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor
from twins import Net, batch, same_when_fitted, stack, train

import snugfit
from snugfit.capture.rules import RULES
from snugfit.errors import UnsupportedError
from snugfit.units import MiB


def mixing(x: Tensor) -> Tensor:
    return F.linear(x, torch.full((32, 32), 0.03).triu())


def custom(name, kernel, fake):
    op = torch.library.custom_op(f"snugfit_tests::{name}", kernel, mutates_args=())
    op.register_fake(fake)
    op.register_autograd(lambda _, gradient: op(gradient.float()))
    return op


def widened(x: Tensor) -> Tensor:
    return mixing(x).float()


LIBRARY = torch.library.Library("snugfit_tests", "FRAGMENT")
LIBRARY.define("opaque(Tensor x) -> Tensor")
LIBRARY.impl("opaque", widened, "CPU")
LIBRARY.define("hungry(Tensor x) -> Tensor")
LIBRARY.impl("hungry", lambda x: x.repeat(3, 1, 1).sum(0), "CPU")
PURE = custom("pure", widened, torch.empty_like)
NARROW = custom("narrow", mixing, torch.empty_like)
CAST = custom("cast", widened, torch.empty_like)
CAST.register_autocast("cpu", torch.float32)
OPS = {
    "opaque": lambda x: x + torch.ops.snugfit_tests.opaque(x.detach()),
    "pure": PURE,
    "with a rule for autocast": CAST,
    "with autocast's type": NARROW,
}


def under_autocast(op, rows=2048):
    def run(net, x):
        with torch.autocast("cpu"):
            return net.after(op(net.before(x).float())).float()

    def program(fit):
        model = fit(Net(run, before=stack(), after=stack()))
        return [train(model, batch(rows)) for _ in range(3)]

    return program


@pytest.mark.parametrize("name", OPS)
def test_a_kernel_runs_under_the_callers_autocast(name):
    same_when_fitted(under_autocast(OPS[name]), methods=("offload", "recompute"))


def test_so_do_its_tiles():
    def close(got, want):
        torch.testing.assert_close(got[0][0], want[0][0], rtol=0, atol=1e-6)

    def program(fit):
        model = fit(Net(lambda _, x: PURE(x.expand(2**18, 32).sin()).sum(1)))
        with torch.autocast("cpu"), torch.no_grad():
            return [[model(batch(1)).clone()]]

    snugfit.register_rule(PURE, halo={0: 0})
    try:
        assert same_when_fitted(program, "16MiB", close).tiles > 1
    finally:
        del RULES["snugfit_tests::pure"]


def test_an_op_with_a_rule_and_a_wrong_fake_kernel_is_refused():
    snugfit.register_rule(NARROW, halo={0: 0})
    try:
        with pytest.raises(UnsupportedError, match=r"returns torch.bfloat16.*register_autocast"):
            same_when_fitted(under_autocast(NARROW))
    finally:
        del RULES["snugfit_tests::narrow"]


def test_later_steps_leave_room_for_what_an_opaque_kernel_has_taken():
    def run(net, x):
        x = net.before(x)
        return net.after(x + torch.ops.snugfit_tests.hungry(x.detach()))

    model = snugfit.fit(Net(run, before=stack(depth=12), after=stack()), "16MiB")
    with pytest.warns(snugfit.BudgetWarning):
        [train(model, batch(8192)) for _ in range(2)]
    train(model, batch(8192))
    assert snugfit.report(model).measured_peak <= 16 * MiB
