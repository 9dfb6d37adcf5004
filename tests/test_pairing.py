"""Several `reuse` or `remember` calls of one function, which the inverse may make in any order.

A sum is the same whichever of its terms is which, so only the gradient shows it if the calls are mixed up.
"""

import copy
import itertools
import random

import numpy
import pytest
import torch
from helpers import Counted, assert_flat, engine_runs, large, mlp, peak
from programs import plain_scan
from torch import nn

from invtorch import InversionError, invertible_checkpoint, remember, reuse, scan
from invtorch.nn import AdditiveCoupling

not_simulated = pytest.mark.not_simulated("sparse and nested tensors")
ROWS, TURNS = 70, 24


class Tagged(torch.Tensor):
    pass


def shift(steps):
    return torch.eye(ROWS, dtype=torch.float64).roll(int(steps), 0)


def propagate(f, x, matrix):
    return f(torch.sparse.mm(matrix, x) * getattr(matrix, "weight", 1))


def labelled(matrix):
    matrix.weight = 3
    return matrix


def permuted(f, x, order):
    return f(x[order])


def softened(x, mask):
    return (x + mask).sigmoid()


def selected(x, scores):
    """How many elements it saves depends on `scores`."""
    return x * x[scores > 0].sin().mean()


def times_length(x, items):
    return x.sin() * torch.full_like(x, len(items) - 69)


def jagged(f, x):
    return reuse(f, torch.nested.nested_tensor_from_jagged(x, torch.tensor([0, 30, ROWS]))).values()


def subclass(f, x):
    return reuse(f, x.as_subclass(Tagged)).as_subclass(torch.Tensor)


def rolled(steps):
    return [(row + steps) % ROWS for row in range(ROWS)]


# Each makes the first or the second of two calls that look alike. `u` is constant, and `near` is a sparse matrix.
TERMS = {
    "dense": lambda f, b, u, near, first: reuse(f, b if first else u),
    "complex": lambda f, b, u, near, first: reuse(torch.mul, b, (1j if first else 2 + 1j) * u).real,
    "16 bits": lambda f, b, u, near, first: reuse(torch.mul, b, (u if first else u.cos()).bfloat16()),
    "masked": lambda f, b, u, near, first: reuse(softened, b, torch.where(u[:1] > first, -torch.inf, u)),
    "same": lambda f, b, u, near, first: reuse(f, b),
    "selecting": lambda f, b, u, near, first: reuse(selected, b, u if first else -u),
    "indices": lambda f, b, u, near, first: reuse(permuted, f, b, torch.tensor(rolled(first))),
    "long list": lambda f, b, u, near, first: reuse(permuted, f, b, rolled(first)),
    "by keyword": lambda f, b, u, near, first: reuse(torch.mul, b, other=u if first else u.cos()),
    "in a tuple": lambda f, b, u, near, first: reuse(torch.stack, (b, u if first else u.cos())).prod(0),
    "numbers": lambda f, b, u, near, first: reuse(torch.mul, b, 2.0 if first else 3.0),
    "two dtypes": lambda f, b, u, near, first: reuse(torch.mul, b, u.float() if first else u.cos()),
    "lists of two lengths": lambda f, b, u, near, first: reuse(times_length, b, [0] * (70 + first)),
    "subclass": lambda f, b, u, near, first: subclass(f, b if first else u),
    "jagged": lambda f, b, u, near, first: jagged(f, b if first else u),
    "sparse, one made inside": lambda f, b, u, near, first: reuse(propagate, f, b, near.t() if first else near),
    "sparse, both made inside": lambda f, b, u, near, first: reuse(propagate, f, b, shift(first).to_sparse()),
}
KINDS = [pytest.param(name, marks=[not_simulated] * name.startswith(("sparse", "jagged"))) for name in TERMS]


def plainly(forth, back, state, us):
    for u in us:
        state = forth(*state, u=u)
    return state


def as_layers(forth, back, state, us):
    for u in us:
        state = invertible_checkpoint(forth, back, *state, u=u)
    return state


def as_a_loop(forth, back, state, us, **options):
    return scan(lambda state, u: (forth(*state, u=u), None), lambda state, u: back(*state, u=u), state, us, **options)[
        0
    ]


def without_a_tolerance(*arguments):
    return as_a_loop(*arguments, tolerance=None)


def gradients_of(run, net, update, undo, turns=TURNS):
    """The update passes through more activations than the check samples."""
    torch.manual_seed(1)
    random.seed(1)
    x, us = torch.randn(ROWS, 4, dtype=torch.float64, requires_grad=True), torch.randn(turns, ROWS, 4).double()

    def push(total):
        return total.sin().sin().sin().sin().sin() / 10

    a, b = run(
        lambda a, b, u: (b, a + push(update(b, u))), lambda b, y, u: (y - push(undo(b, u)), b), (x.sin(), x.cos()), us
    )
    return torch.autograd.grad((a * b).sum(), [x, *net.parameters()], materialize_grads=True)


def assert_like_plain(run, net, update, undo=None, **options):
    with engine_runs():
        actual = gradients_of(run, net, update, undo or update, **options)
    torch.testing.assert_close(actual, gradients_of(plainly, net, update, None, **options))


def small(*middle):
    return nn.Sequential(nn.Linear(4, 4), *middle, nn.Tanh()).double()


@pytest.mark.parametrize("run", [as_layers, as_a_loop, without_a_tolerance])
@pytest.mark.parametrize("order", [(True, False), (False, True)], ids=["same order", "last first"])
@pytest.mark.parametrize("kind", KINDS)
def test_two_calls_whose_results_are_summed(kind, order, run):
    f, near = small(), shift(1).to_sparse() if kind.startswith("sparse") else None

    def in_order(*order):
        return lambda b, u: sum(TERMS[kind](f, b, u, near, first) for first in order)

    assert_like_plain(run, f, in_order(True, False), in_order(*order), turns=2 if run is as_layers else 7)


@not_simulated
@pytest.mark.parametrize("middle", [nn.Dropout, lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4))])
def test_calls_that_cannot_be_told_apart_get_their_state_last_first(middle):
    def program(run):
        f = copy.deepcopy(original)

        def in_order(*order):
            return lambda b, u: sum(TERMS["sparse, both made inside"](f, b, u, None, first) for first in order)

        return gradients_of(run, f, in_order(True, False), in_order(False, True), turns=3)

    original = small(middle())
    with engine_runs():
        actual = program(as_layers)
    torch.testing.assert_close(actual, program(plainly))


@pytest.mark.parametrize(("is_last_first", "evaluations"), [(True, 2), (False, 3)])
def test_a_loop_runs_the_calls_twice_if_they_come_last_first(is_last_first, evaluations):
    f = Counted(small())
    undo = (lambda b, u: reuse(f, u) + reuse(f, b)) if is_last_first else (lambda b, u: reuse(f, b) + reuse(f, u))
    gradients_of(as_a_loop, f, lambda b, u: reuse(f, b) + reuse(f, u), undo)
    assert f.calls == 2 * (2 + evaluations * (TURNS - 1))  # the first turn is a step by itself


def test_a_loop_that_makes_two_calls_only_in_some_turns():
    f = small()
    assert_like_plain(as_a_loop, f, lambda b, u: reuse(f, b) + reuse(f, u) if u[0, 0] > 0 else b)


def test_a_loop_whose_readout_calls_the_same_function():
    def gradients(run):
        last, ys = run(
            lambda state, u: ((state[1], state[0] + reuse(f, state[1]) / 10), reuse(f, state[0] + u)),
            lambda state, u: (state[1] - reuse(f, state[0]) / 10, state[0]),
            (us[0], us[1]),
            us,
        )
        return torch.autograd.grad(last[0].sum() + ys.square().sum(), list(f.parameters()))

    f, us = small(), torch.randn(TURNS, 6, 4, dtype=torch.float64)
    with engine_runs():
        actual = gradients(scan)
    torch.testing.assert_close(actual, gradients(plain_scan))


def test_a_loop_whose_calls_come_in_the_same_order_is_flat_in_memory():
    f, x = mlp(16), torch.randn(large(256), 16)

    def update(b):
        return (reuse(f, b) + reuse(f, -b)) / 100

    def step(stretches):
        forth, back = lambda s, _: ((s[1], s[0] + update(s[1])), None), lambda s, _: (s[1] - update(s[0]), s[0])
        scan(forth, back, (x, x.clone()), steps=1 + 20 * stretches)[0][1].sum().backward()

    with engine_runs():
        assert_flat(lambda depth: peak(lambda: step(depth // 2)))


@not_simulated
@pytest.mark.parametrize("which", [0, 1])
def test_in_a_loop_each_tensor_keeps_its_own_attributes(which):
    f, matrices = small(), [shift(1).to_sparse(), shift(2).to_sparse()]
    labelled(matrices[which])
    first, second = matrices
    assert_like_plain(
        as_a_loop,
        f,
        lambda b, u: reuse(propagate, f, b, first) * reuse(propagate, f, b, second),
        lambda b, u: reuse(propagate, f, b, second) * reuse(propagate, f, b, first),
    )


@pytest.mark.parametrize("run", [as_layers, as_a_loop, without_a_tolerance])
def test_reuse_of_an_invertible_layer(run):
    layer = AdditiveCoupling(mlp(2), mlp(2)).double()
    assert_like_plain(run, layer, lambda b, u: reuse(layer, b))


def test_a_layer_whose_inverse_works_in_place_on_what_it_gave_to_reuse():
    def undo(b, u):
        result = reuse(f, own := b.clone())
        own.zero_()
        return result

    f = small()
    assert_like_plain(as_layers, f, lambda b, u: reuse(f, b), undo, turns=3)


class Gain(nn.Module):
    def forward(self):
        return random.uniform(0, 2)


@pytest.mark.parametrize("get", [lambda module: module, lambda module: module.forward], ids=["module", "method"])
def test_remember_tells_two_modules_of_one_class_apart(get):
    f, one, other = small(), Gain(), Gain()
    assert_like_plain(
        as_layers,
        f,
        lambda b, u: remember(get(one)) * f(b) + remember(get(other)) * u,
        lambda b, u: remember(get(other)) * u + remember(get(one)) * f(b),
        turns=3,
    )


def test_remember_takes_a_module_that_is_new_in_each_call():
    f = small()
    assert_like_plain(as_layers, f, lambda b, u: remember(Gain()) * f(b) + remember(Gain()) * u, turns=3)


def test_remember_tells_functions_apart_that_the_inverse_calls_in_another_order():
    def gain():
        return random.uniform(1, 2)

    def function(x):
        return (x * remember(gain) + remember(random.uniform, 3, 4) + remember(torch.rand, ())).sinh()

    def inverse(y):
        remember(random.random)  # Only the inverse makes this call.
        return (y.asinh() - remember(torch.rand, ()) - remember(random.uniform, 3, 4)) / remember(gain)

    def gradient(run):
        random.seed(0), torch.manual_seed(0)
        x = torch.randn(6, dtype=torch.float64, requires_grad=True)
        return torch.autograd.grad(run(x * 1).sum(), x)

    with engine_runs():
        actual = gradient(lambda x: invertible_checkpoint(function, inverse, x))
    torch.testing.assert_close(actual, gradient(function))


class Activations:
    def gentle(self, x):
        return x.tanh()


ACTIVATIONS = Activations()
NEW_ARGUMENTS = {  # with the evaluations of a step: one more if the inverse's call cannot be matched
    "method": (lambda: ACTIVATIONS.gentle, 2),
    "NumPy integer": (lambda: numpy.arange(3)[2], 2),
    "complex number": (lambda: complex(float("1"), 2), 2),
    "NaN": (lambda: float("nan"), 3),
    "lambda": (lambda: lambda x: x.sin(), 3),
    "method of a new object": (lambda: Activations().gentle, 3),
    "object in a dict in a list": (lambda: [{"options": Activations()}], 3),
}


@pytest.mark.parametrize("name", NEW_ARGUMENTS)
def test_an_argument_that_is_a_new_object_in_each_call(name):
    (make, evaluations), f = NEW_ARGUMENTS[name], Counted(mlp(4).double())
    a, b = torch.randn(2, 6, 4, dtype=torch.float64, requires_grad=True)

    def update(x, option):
        return option(f(x)) if callable(option) else f(x)

    def function(a, b):
        return b, a + reuse(update, b, make())

    def gradients(outputs):
        return torch.autograd.grad(outputs[1].sin().sum(), [a, b, *f.parameters()])

    with engine_runs():
        actual = gradients(
            invertible_checkpoint(function, lambda b, y: (y - reuse(update, b, make()), b), a * 1, b * 1)
        )
    assert f.calls == evaluations
    torch.testing.assert_close(actual, gradients((b, a + update(b, make()))))


def test_a_number_that_differs_in_the_replay_is_still_an_error():
    f, gains = mlp(4), itertools.count(1)
    y = invertible_checkpoint(
        lambda x: reuse(lambda x, gain, _: f(x) * gain, x, next(gains), object()),
        None,
        torch.ones(2, 4),
        keep_input=True,
    )
    with pytest.raises(InversionError, match="another `reuse` call"):
        y.sum().backward()


@pytest.mark.parametrize(
    "make",
    [
        lambda: [mlp(4), mlp(4)],
        lambda: [mlp(4).forward, mlp(4).forward],
        lambda: [torch.sin, torch.cos],
        lambda: [lambda x: x.sin(), lambda x: x.cos()],
    ],
    ids=["module", "method", "built-in", "lambda"],
)
def test_other_code_as_an_argument_of_the_replay_is_an_error_without_the_check_too(make):
    turns, x = iter(make()), torch.ones(2, 4, requires_grad=True)
    y = invertible_checkpoint(
        lambda x: reuse(lambda x, f: f(x * 2), x, next(turns)), None, x, keep_input=True, check=False
    )
    with pytest.raises(InversionError, match="another `reuse` call"):
        y.sum().backward()


def test_a_remembered_array_may_be_changed_in_place():
    def gain():
        array = remember(numpy.ones, 3)
        array *= 2
        return torch.tensor(array)

    x = torch.randn(3, dtype=torch.float64, requires_grad=True)
    with engine_runs():
        y = invertible_checkpoint(lambda x: (x * gain()).sinh(), lambda y: y.asinh() / gain(), x * 1)
        y.sum().backward()
    torch.testing.assert_close(x.grad, 2 * (2 * x).cosh())


@pytest.mark.parametrize("check", [False, True])
@pytest.mark.parametrize("loop", [False, True])
def test_calls_that_differ_only_in_a_keyword(loop, check):
    class Gated(nn.Linear):
        def forward(self, x, gate):
            return (super().forward(x) * gate).tanh() / 4

    def update(b):
        return reuse(f, b, gate=b.cos()) + reuse(f, b, gate=b.sin())

    def step(pair, x):
        return (pair[1], pair[0] + update(pair[1])), x

    def back(pair, _):
        return pair[1] - update(pair[0]), pair[0]

    def engine():
        if loop:
            return scan(step, back, start, xs, tolerance=1e-4 if check else None)[0]
        function, inverse = lambda *pair: step(pair, None)[0], lambda *pair: back(pair, None)
        return invertible_checkpoint(function, inverse, *(each * 1 for each in start), check=check)

    f, xs = Gated(4, 4).double(), torch.zeros(TURNS if loop else 1)
    start = tuple(torch.randn(6, 4, dtype=torch.float64, requires_grad=True) for _ in range(2))
    leaves = [*start, *f.parameters()]
    with engine_runs():
        actual = torch.autograd.grad(engine()[1].sin().sum(), leaves)
    torch.testing.assert_close(actual, torch.autograd.grad(plain_scan(step, back, start, xs)[0][1].sin().sum(), leaves))
