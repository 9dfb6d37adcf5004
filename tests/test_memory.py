"""Memory at the allocator does not grow with depth, and goes as soon as it can."""

import contextlib
import gc
import weakref

import pytest
import torch
from blocks import Closure, Plain, Subclass, freeing_forms
from helpers import assert_flat, engine_runs, is_freed, large, mlp, peak, run_python
from imitation import imitate_accelerator
from torch import nn

import invtorch
from invtorch import InvertibleLinear, InvertibleSequential, invertible_checkpoint
from invtorch._engine import allocations
from invtorch._engine.steps.step import Step
from invtorch.nn import AdditiveCoupling, AffineCoupling


class Conditioned(nn.Linear):
    def forward(self, x, cond):
        return (super().forward(x) * cond).tanh()


class Masked(nn.Linear):
    def __init__(self, *sizes):
        super().__init__(*sizes)
        self.register_buffer("mask", torch.ones(256, 256))

    def forward(self, x):
        return super().forward(x).tanh() * self.mask[0, :16]


def train(net, x):
    net(x).square().mean().backward()


def under_autocast(net, x):
    with torch.autocast(x.device.type, torch.bfloat16):
        y = net(x)
    y.square().mean().backward()


def retained(net, x):
    value = net(x).square().mean()
    value.backward(retain_graph=True)
    value.backward(retain_graph=True)


def with_context(net, x):
    cond = torch.ones(len(x), 16, requires_grad=True) * 1
    for block in net:
        x = block(x, cond=cond)
    x.square().mean().backward()


def read_then_train(net, x):
    (net(x) + x).square().mean().backward()


def input_gradient(net, x):
    torch.autograd.grad(net(x.requires_grad_()).square().mean(), x)


class Branching(nn.Linear):
    """The loss does not need what the metric's branch saves."""

    def forward(self, x, metrics):
        metrics.append(super().forward(x).sin().sin().mean())
        return x.tanh() * self.bias


def leave_a_branch_out(net, x):
    metrics = []
    for block in net:
        x = block(x, metrics=metrics)
    x.square().mean().backward(retain_graph=True)


SCENARIOS = {
    "plain": (lambda: mlp(16), train),
    "dropout": (lambda: mlp(16, nn.Dropout()), train),
    "batch norm": (lambda: mlp(16, nn.BatchNorm1d(32)), train),
    "autocast": (lambda: mlp(16), under_autocast),
    "context": (lambda: Conditioned(16, 16), with_context),
    "retain_graph": (lambda: mlp(16), retained),
    "skip": (lambda: mlp(16), read_then_train),
    "autograd.grad": (lambda: mlp(16), input_gradient),
    "retain_graph with an unused metric": (lambda: Branching(16, 16), leave_a_branch_out),
    "constant buffer": (lambda: Masked(16, 16), train),
}


def peak_at(depth, build, step=train, device=None):
    net, x = build(depth), torch.randn(large(2048), 32)
    return peak(lambda: step(net, x.clone()), device)


@pytest.mark.parametrize("scenario", SCENARIOS)
@pytest.mark.parametrize(
    ("chain", "form"),
    [
        (InvertibleSequential, AdditiveCoupling),
        *((nn.Sequential, form) for form in (AdditiveCoupling, Subclass, Closure)),
    ],
)
def test_flat_in_depth(chain, form, scenario, device):
    subnet, step = SCENARIOS[scenario]

    def build(depth):
        return chain(*(form(subnet(), subnet()) for _ in range(depth)))

    assert_flat(lambda depth: peak_at(depth, build, step, device))


def test_the_meter_does_not_start_from_what_the_last_backward_still_holds(device):
    net, x = nn.Linear(32, 32), torch.randn(4096, 32)
    assert len({peak(lambda: input_gradient(net, x.clone()), device) for _ in range(100)}) == 1


def test_the_meter_sees_plain_autograd_grow():
    def build(depth):
        return nn.Sequential(*(Plain(mlp(16), mlp(16)) for _ in range(depth)))

    assert peak_at(16, build) > 2.5 * peak_at(4, build)


@pytest.mark.parametrize("step", [train, retained])
@pytest.mark.parametrize(
    "layer",
    [
        lambda: InvertibleLinear(32, 32),
        lambda: AffineCoupling(nn.Linear(16, 32), clamp=0.1),
        lambda: invtorch.nn.Permute(32),
        lambda: InvertibleSequential(AdditiveCoupling(mlp(16)), InvertibleLinear(32, 32)),
    ],
)
def test_other_layers_are_flat_too(layer, step, device):
    def build(depth):
        return InvertibleSequential(InvertibleLinear(32, 32), *(layer() for _ in range(depth)))

    assert_flat(lambda depth: peak_at(depth, build, step, device))


class Swap(invtorch.InvertibleModule):
    function = inverse = staticmethod(lambda a, b: (b, a))


def test_a_layer_that_only_hands_its_inputs_on_is_flat():
    def build(depth):
        return InvertibleSequential(*(layer for _ in range(depth) for layer in (AdditiveCoupling(mlp(16)), Swap())))

    def step(net, x):
        torch.mul(*net(*x.chunk(2, 1))).mean().backward()

    assert_flat(lambda depth: peak_at(depth, build, step))


@pytest.mark.cpu_only
@freeing_forms
@pytest.mark.parametrize("backward", [None, "retained", "last"])
def test_everything_goes_with_the_output(form, backward, no_collector):
    net = nn.Sequential(*(form(mlp(16, nn.Dropout()), mlp(16, nn.BatchNorm1d(32))) for _ in range(3)))

    def step():
        y = net(torch.randn(64, 32, requires_grad=True))
        if backward:
            y.sum().backward(retain_graph=backward == "retained")

    step()
    steps = sum(type(each) is Step for each in gc.get_objects())
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        step()
    assert sum(allocations(profile)) == 0
    assert sum(type(each) is Step for each in gc.get_objects()) == steps


@pytest.mark.cpu_only
@freeing_forms
@pytest.mark.parametrize("kind", [torch.OutOfMemoryError, ValueError])
@pytest.mark.parametrize("defers_checks", [False, True])
def test_everything_goes_after_a_replay_that_raised(form, kind, defers_checks, no_collector, monkeypatch):
    """As a loop needs that tries a smaller batch after running out of memory."""
    if defers_checks:
        imitate_accelerator(monkeypatch)

    def fail(module, args):
        if invtorch.replaying():
            raise kind

    net = nn.Sequential(*(form(mlp(16), mlp(16)) for _ in range(3)))
    net[1].get_submodule("0.f" if isinstance(net[1], InvertibleSequential) else "f")[2].register_forward_pre_hook(fail)

    def step():
        net.zero_grad()
        y = net[2](held := net[:2](torch.randn(64, 32, requires_grad=True)))
        assert is_freed(held)
        with pytest.raises(kind):
            y.sum().backward()

    step()
    activations = sum(type(each) is torch.Tensor for each in gc.get_objects())
    step()
    assert sum(type(each) is torch.Tensor for each in gc.get_objects()) == activations


def test_context_from_earlier_in_the_chain_makes_no_cycle(no_collector):
    first, second = InvertibleLinear(4, 4), AdditiveCoupling(Conditioned(2, 2))
    h = first(torch.randn(3, 4))
    y = second(h, cond=h.sum())
    storage = weakref.ref(y.untyped_storage())
    del h, y
    assert storage() is None


@pytest.mark.parametrize(("ending", "count"), [("backward", 2_000), ("read", 2_000), ("drop", 10_000)])
def test_thousands_of_layers(ending, count):
    """Recursion would exceed Python's limit, or when the steps are freed, the C stack."""
    weight = torch.tensor(1.0001, dtype=torch.float64, requires_grad=True)
    h = x = torch.ones(2, dtype=torch.float64)
    calls = []
    for _ in range(count):
        h = invertible_checkpoint(lambda x: x * weight, lambda y: calls.append(None) or y / weight, h)
    if ending == "backward":
        h.sum().backward()
        torch.testing.assert_close(weight.grad, 2 * count * weight ** (count - 1))
    elif ending == "read":
        torch.testing.assert_close(x, torch.ones_like(x))
    del h, x
    assert len(calls) == (0 if ending == "drop" else count)


class Filter(invtorch.InvertibleModule):
    """It computes a slice, laid out as the real part of a complex tensor is."""

    def __init__(self, clones):
        super().__init__()
        self.gain, self.clones = nn.Parameter(0.1 * torch.randn(())), clones

    def function(self, x):
        y = torch.stack([(x.sinh() * self.gain.exp()).asinh(), x], -1)[..., 0]
        return y.clone() if self.clones else y

    def inverse(self, y):
        return (y.sinh() / self.gain.exp()).asinh()


@pytest.mark.parametrize("chain", [invtorch.InvertibleSequential, nn.Sequential])
def test_layers_that_return_slices_are_flat_with_the_clone_that_diagnose_advises(chain):
    x = torch.randn(large(64), 64, requires_grad=True)
    assert "return a clone" in str(invtorch.diagnose(chain(*(Filter(False) for _ in range(8))), x))
    shallow, deep = (chain(*(Filter(True) for _ in range(depth))) for depth in (4, 16))
    assert peak(lambda: deep(x.clone()).sum().backward()) < 1.1 * peak(lambda: shallow(x.clone()).sum().backward())


def test_the_gradient_at_a_returned_slice_includes_its_use_inside_the_layer():
    def function(x):
        a, b = (2 * x).chunk(2, 1)
        return a, b + a.sin()

    def inverse(a, b):
        return torch.cat([a, b - a.sin()], 1) / 2

    def gradients(call):
        a, b = call(x.clone())
        return torch.autograd.grad((a * b).sum(), [a, x])

    x = torch.randn(4, 6, dtype=torch.float64, requires_grad=True)
    with engine_runs():
        actual = gradients(lambda x: invtorch.invertible_checkpoint(function, inverse, x))
    torch.testing.assert_close(actual, gradients(function))


@pytest.mark.parametrize("kind", ["chain", "exact chain", "loop"])
def test_everything_goes_after_a_forward_that_raised(kind, checks, no_collector):
    class Failing(nn.Linear):
        def forward(self, x):
            storages.append(weakref.ref(x.untyped_storage()))
            if len(storages) == 4:
                raise torch.OutOfMemoryError
            return super().forward(x).tanh()

    def step(pair, _):
        return (pair[1], pair[0] + invtorch.reuse(f, pair[1])), None

    f, storages = Failing(4, 4), []
    with contextlib.suppress(torch.OutOfMemoryError):
        if kind == "loop":
            invtorch.scan(step, lambda pair, _: pair, (torch.randn(6, 4), torch.randn(6, 4)), steps=30)
        else:
            InvertibleSequential(*[AdditiveCoupling(f, f, exact=kind != "chain")] * 3)(torch.randn(6, 8))
    assert [link() for link in storages] == [None] * 4


@pytest.mark.parametrize("chain", [InvertibleSequential, nn.Sequential])
@pytest.mark.parametrize("order", [1, -1])
def test_a_retained_pass_for_each_layer(chain, order):
    def gradients_by_layer(net, x):
        value = net(x * 1).square().mean()
        return [torch.autograd.grad(value, layer.f[2].bias, retain_graph=True) for layer in list(net)[::order]]

    def peak_at(depth):
        net, x = chain(*(AdditiveCoupling(mlp(8), mlp(8)) for _ in range(depth))), torch.randn(large(1024), 16)
        with engine_runs():
            actual = gradients_by_layer(net, x)
        with invtorch.disabled():
            torch.testing.assert_close(actual, gradients_by_layer(net, x), rtol=1e-3, atol=1e-5)
        return peak(lambda: gradients_by_layer(net, x))

    assert_flat(peak_at)


def test_the_pass_that_went_furthest_lets_the_later_layers_take_their_step():
    def program():
        between = net[:2](x)
        early, late = between.mean(), net[2](between).square().mean()
        del between
        torch.autograd.grad(late, list(net[2].parameters()), retain_graph=True)
        torch.autograd.grad(late, list(net[2][-1].parameters()), retain_graph=True)
        with torch.no_grad():
            net[2][1].f[0].weight += 1
        return torch.autograd.grad(early, list(net[:2].parameters()))

    layers, x = [AdditiveCoupling(mlp(4), mlp(4)) for _ in range(5)], torch.randn(6, 8)
    net = InvertibleSequential(*layers[:2], InvertibleSequential(*layers[2:], keep_input=False))
    with engine_runs():
        actual = program()
    with invtorch.disabled():
        torch.testing.assert_close(actual, program())


@pytest.mark.cpu_only
@pytest.mark.parametrize("tolerance", [None, 1e-4])
def test_a_deep_graph_is_freed_on_a_small_stack(tolerance):
    """From PyTorch 2.13, the nodes that Python has looked at free each other by recursion."""
    child = run_python(
        "-c",
        f"""
        import threading, torch, invtorch
        layer = invtorch.InvertibleSequential(
            invtorch.nn.AdditiveCoupling(torch.sin), keep_input=False, tolerance={tolerance}
        )
        graph = [torch.ones(1, 2, requires_grad=True) * 1]
        for _ in range(3000):
            graph[0] = layer(graph[0])
        threading.stack_size(2**19)
        (thread := threading.Thread(target=graph.clear)).start()
        thread.join()
        print(graph)
        """,
    )
    assert (child.returncode, child.stdout) == (0, "[]\n"), child.stderr


@pytest.mark.cpu_only
def test_a_call_of_thousands_of_operations_is_freed_on_a_small_stack():
    child = run_python(
        "-c",
        """
        import threading, torch, invtorch

        class Recurrence(torch.nn.Linear):
            rebinds = False

            def forward(self, x):
                for _ in range(3000):
                    x = x.tanh()
                    if self.rebinds:
                        x.data = x.data.clamp(-1, 1)
                return super().forward(x)

        def chain(budget=0):
            return invtorch.InvertibleSequential(invtorch.nn.AdditiveCoupling(Recurrence(2, 2)), budget=budget)

        def work():
            for budget, Recurrence.rebinds in [(0, False), (10**9, False), (0, True)]:
                net = chain(budget)
                for _ in range(2):  # Only the first call looks at each node, unless it finds rebinding.
                    net(torch.ones(1, 4, requires_grad=True)).sum().backward()
            invtorch.diagnose(torch.nn.Sequential(chain(), Recurrence(4, 4)), torch.ones(1, 4))
            print("done")

        threading.stack_size(2**19)
        threading.Thread(target=work).start()
        """,
    )
    assert (child.returncode, child.stdout) == (0, "done\n"), child.stderr
