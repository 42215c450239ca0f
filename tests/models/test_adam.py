import torch
from oracle import assert_identical

from fastrbm.training.adam import Adam


def test_advancing_is_a_step_of_torchs_adam_that_clears_the_gradients():
    def run(own):
        torch.manual_seed(0)
        learned = [torch.randn(n, 3, requires_grad=True) for n in (2, 5, 1)]
        groups = [{"params": learned[:2], "weight_decay": 0.3}, {"params": learned[2:]}]
        options = {"betas": (0.8, 0.9), "eps": 0.01}
        adam = Adam(groups, **options) if own else torch.optim.Adam(groups, fused=True, **options)
        for step in range(8):
            adam.param_groups[0]["lr"] = 0.1 / (1 + step)
            # Some get their first gradient late, and then go without one.
            for x in learned[: 1 + step % 3]:
                x.grad = torch.randn_like(x)
            adam.advance() if own else (adam.step(), adam.zero_grad())
            assert all(x.grad is None for x in learned)
            if step == 4:
                adam.load_state_dict(adam.state_dict())
        return learned, adam.state_dict()["state"]

    assert_identical(run(True), run(False))
