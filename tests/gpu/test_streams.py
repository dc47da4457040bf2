"""Models that use streams of their own. The stub fails a test in which two streams race."""

import pytest
import torch
from twins import WAYS, Net, same_when_fitted, stack, train

pytestmark = pytest.mark.gpu

MIDDLES = {
    "ops alone": lambda hidden: hidden,
    "an address": lambda hidden: hidden if hidden.data_ptr() else None,
}


@pytest.mark.parametrize("middle", MIDDLES)
def test_a_branch_on_a_side_stream(middle):
    def run(net, x):
        hidden, main = net.first(x), torch.cuda.current_stream()
        side.wait_stream(main)
        with torch.cuda.stream(side):
            branch = net.second(MIDDLES[middle](net.second(hidden)))
            hidden.record_stream(side)
        trunk = MIDDLES[middle](net.third(hidden))
        main.wait_stream(side)
        branch.record_stream(main)
        return net.third(trunk + branch)

    def program(fit):
        model = fit(Net(run, first=stack(), second=stack(), third=stack()).cuda())
        return [train(model, torch.randn(2048, 32, device="cuda")) for _ in range(4)]

    side = torch.cuda.Stream()
    same_when_fitted(program, **WAYS["both"])
