"""However a function reaches a setting, its replay sees the value that forward saw.

Each setting is a gain, which goes from 2 to 3 between forward and backward. The checks are off, so that only the
gradient can show a replay that sees 3.
"""

import functools
import sys
import types

import pytest
import torch
from callables import Compiled, Disguised, Opaque, decorated
from helpers import engine_runs
from torch import nn

from invtorch import InversionWarning, InvertibleModule, invertible_checkpoint, reuse, scan

GAIN = 2.0
settings = types.ModuleType("settings")


@pytest.fixture(autouse=True)
def gains_of_two(monkeypatch):
    monkeypatch.setattr(sys.modules[__name__], "GAIN", 2.0)
    monkeypatch.setattr(settings, "gain", 2.0, raising=False)


def set_global():
    global GAIN
    GAIN = 3.0


def set_gain(box):
    return functools.partial(setattr, box, "gain", 3.0)


class Box:
    def __init__(self):
        self.gain = 2.0
        self.zero = 0  # If a function names this, the search does not take all of the box.

    @property
    def strength(self):
        return self.gain

    def read(self):
        return self.gain

    read_in_disguise = Disguised(read)

    def __call__(self, x):
        return x * self.gain


class Overriding(Box):
    @property
    def strength(self):
        return super(Overriding, self).strength + self.zero  # noqa: UP008

    def read(self):
        return super().read() + self.zero

    def __call__(self, x):
        return Box.__call__(self, x) + self.zero


# Each returns a function that multiplies by the gain, and one that changes the gain.


def a_global():
    return lambda x: x * GAIN, set_global


def a_global_of_another_module():
    return lambda x: x * settings.gain, set_gain(settings)


def an_entry_of_a_large_dict():
    table, key = dict.fromkeys(range(1000), 2.0), 700
    return lambda x: x * table[key], lambda: table.update({key: 3.0})


def an_item_counted_from_the_end():
    boxes, index = [Box() for _ in range(100)], -1
    return lambda x: x * boxes[index].gain, set_gain(boxes[-1])


def a_property():
    box = Box()
    return lambda x: x * box.strength + box.zero, set_gain(box)


def a_method():
    box = Box()
    return lambda x: x * box.read() + box.zero, set_gain(box)


def a_property_of_the_base_class():
    box = Overriding()
    return lambda x: x * box.strength, set_gain(box)


def a_method_through_super():
    box = Overriding()
    return lambda x: x * box.read(), set_gain(box)


def a_method_through_the_name_of_the_base_class():
    box = Overriding()
    return box.__call__, set_gain(box)


def a_disguised_member():
    box = Box()
    return lambda x: x * box.read_in_disguise() + box.zero, set_gain(box)


def a_call_of_an_object():
    box = Box()
    return lambda x: box(x) + box.zero, set_gain(box)


def a_call_of_an_attribute():
    holder = types.SimpleNamespace(box=Box())
    return lambda x: holder.box(x) + holder.box.zero, set_gain(holder.box)


def a_partial_in_code_that_names_args():
    box, options = Box(), types.SimpleNamespace(args=0)
    scale = functools.partial(box)
    return lambda x: scale(x) + options.args, set_gain(box)


def an_attribute_of_a_partial():
    scale = functools.partial(torch.mul)
    scale.gain = 2.0
    return lambda x: scale(x, scale.gain), set_gain(scale)


def a_disguised_function():
    box = Box()
    return Disguised(lambda x: x * box.gain), set_gain(box)


def a_disguised_method():
    box = Box()
    return Disguised(box.__call__), set_gain(box)


def a_default_argument():
    box = Box()
    return lambda x, box=box: x * box.gain, set_gain(box)


def a_default_of_a_keyword():
    box = Box()
    return lambda x, *, box=box: x * box.gain, set_gain(box)


def an_argument_of_a_partial():
    box = Box()
    return functools.partial(lambda box, x: x * box.gain, box), set_gain(box)


def a_partial_of_a_callable_object():
    box = Box()
    return functools.partial(box), set_gain(box)


def a_decorated_function():
    box = Box()
    return decorated(lambda x: x * box.gain), set_gain(box)


def a_decorator_of_pytorchs():
    box = Box()
    return torch.enable_grad()(lambda x: x * box.gain), set_gain(box)


def a_tensor_in_a_tuple_in_a_tuple():
    module = nn.Identity()
    module.gains = ((torch.tensor(2.0),),)
    module.forward = lambda x: x * module.gains[0][0]
    return module, lambda: setattr(module, "gains", ((torch.tensor(3.0),),))


def a_module_that_only_a_hook_calls():
    module, hidden = nn.Identity(), [[[[nn.Threshold(1e9, 2.0)]]]]
    module.register_forward_hook(lambda module, args, y: y * hidden[0][0][0][0](y.detach()))
    return module, lambda: setattr(hidden[0][0][0][0], "value", 3.0)


def a_hook_that_takes_keywords():
    module = nn.Identity()
    handle = module.register_forward_hook(lambda module, args, kwargs, y: 2 * y, with_kwargs=True)
    return module, handle.remove


WAYS = [
    a_global,
    a_global_of_another_module,
    an_entry_of_a_large_dict,
    an_item_counted_from_the_end,
    a_property,
    a_method,
    a_property_of_the_base_class,
    a_method_through_super,
    a_method_through_the_name_of_the_base_class,
    a_disguised_member,
    a_call_of_an_object,
    a_call_of_an_attribute,
    a_partial_in_code_that_names_args,
    an_attribute_of_a_partial,
    a_disguised_function,
    a_disguised_method,
    a_default_argument,
    a_default_of_a_keyword,
    an_argument_of_a_partial,
    a_partial_of_a_callable_object,
    a_decorated_function,
    a_decorator_of_pytorchs,
    a_tensor_in_a_tuple_in_a_tuple,
    a_module_that_only_a_hook_calls,
    a_hook_that_takes_keywords,
]


def assert_forwards_gradient(couple, change):
    """`couple(a, b)` returns `b, a + sin(2 b)`. A first step fills whatever is cached."""
    a, b = (torch.randn(6, dtype=torch.float64, requires_grad=True) for _ in range(2))
    for is_changed in False, True:
        with engine_runs():
            _, y = couple(a * 1, b * 1)
            if is_changed:
                change()
            (gradient,) = torch.autograd.grad(y.sum(), b)
        torch.testing.assert_close(gradient, 2 * (2 * b.detach()).cos())


@pytest.mark.parametrize("is_marked", [False, True], ids=["called", "reused"])
@pytest.mark.parametrize("way", WAYS)
def test_a_function_reaches_a_setting(way, is_marked):
    scale, change = way()
    if is_marked:
        pair = lambda a, b: (b, a + reuse(scale, b).sin()), lambda b, y: (y - reuse(scale, b).sin(), b)
    else:
        pair = lambda a, b: (b, a + scale(b).sin()), lambda b, y: (y - scale(b).sin(), b)
    assert_forwards_gradient(functools.partial(invertible_checkpoint, *pair, check=False), change)


class Metered(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("energy", torch.zeros(()))
        self.time = 0.0

    def step(self, h, _):
        self.energy += h.detach().square().sum()
        self.time += 0.125
        return h + self.time * h.sin(), None


class Damped(Metered):
    damping = 0.5

    def step(self, h, x):
        return super().step(self.damping * h, x)


def test_the_step_of_a_base_class_updates_its_state_once():
    model, oracle, start = Damped(), Damped(), torch.randn(6, dtype=torch.float64, requires_grad=True)
    with engine_runs():
        gradient = torch.autograd.grad(scan(model.step, None, start, steps=9)[0].sum(), start)
    h = start
    for _ in range(9):
        h, _ = oracle.step(h, None)
    expected = torch.autograd.grad(h.sum(), start), oracle.energy, oracle.time
    torch.testing.assert_close((gradient, model.energy, model.time), expected)


def test_an_overridden_method_counts_only_if_the_code_reaches_it():
    class Source:
        def step(self):
            return self.table

    class Constant(Source):
        level = 0.0

        def step(self):
            return self.level

    class Idle:
        def step(self, h, x):
            return h.sin(), None

    class Driven(Idle):
        def step(self, h, x):
            return super().step(h + self.source.step(), x)

    model, start = Driven(), torch.randn(6, dtype=torch.float64, requires_grad=True)
    model.source = Constant()
    model.source.table = torch.zeros(2, 2)
    with engine_runs():
        y = scan(model.step, None, start, steps=2)[0]
        model.source.table += 1  # Backward would refuse this, had the step been taken to read it.
        gradient = torch.autograd.grad(y.sum(), start)
    torch.testing.assert_close(gradient, torch.autograd.grad(start.sin().sin().sum(), start))


class Driver(Box):
    """Its `__call__` runs a step. If the step were taken to read `record`, backward would refuse the change to it."""

    def __init__(self, form):
        super().__init__()
        self.record, self.form = torch.zeros(2, 6), form

    def __call__(self, a, b):
        b, y = invertible_checkpoint(self.form(self), self.back, a, b, check=False)
        self.record[0] = y.detach()
        return b, y

    def step(self, a, b):
        return b, a + (self.gain * b).sin()

    def back(self, b, y):
        return y - (self.gain * b).sin(), b

    def as_method(self):
        return self.step

    def passing_itself_on(self):
        return lambda a, b: (b, a + (Box.read(self) * b + self.zero * self.gain).sin())

    def as_another_object(self):
        driver = self

        def step(a, b):
            driver.zero += 0
            return driver.step(a, b)

        return step


@pytest.mark.parametrize("form", [Driver.as_method, Driver.passing_itself_on, Driver.as_another_object])
def test_the_call_of_an_object_is_followed_only_where_the_code_may_make_it(form):
    assert_forwards_gradient(driver := Driver(form), set_gain(driver))


def test_a_compiled_closure_is_warned_of_once_and_no_other_compiled_function(no_warning_so_far):
    with pytest.warns(InversionWarning, match="survey.<locals>.step is compiled.*by keyword") as caught:
        for name in "step", "survey.<locals>.Solver.step", "survey.<locals>.step", "survey.<locals>.step":
            invertible_checkpoint(Compiled(lambda x: x.sinh(), name), torch.asinh, torch.ones(3, requires_grad=True))
    assert len(caught) == 1


class ReadsGlobal(InvertibleModule):
    def function(self, a, b):
        return b, a + (GAIN * b).sin()

    def inverse(self, b, y):
        return y - (GAIN * b).sin(), b


def a_layer_with_a_global():
    return ReadsGlobal, set_global


def a_layer_with_a_closure():
    box = Box()

    class Layer(InvertibleModule):
        def function(self, a, b):
            return b, a + (box.gain * b).sin()

        def inverse(self, b, y):
            return y - (box.gain * b).sin(), b

    return Layer, set_gain(box)


def a_layer_with_a_default():
    box = Box()

    class Layer(InvertibleModule):
        def function(self, a, b, *, own=box):
            return b, a + (own.gain * b).sin()

        def inverse(self, b, y, *, own=box):
            return y - (own.gain * b).sin(), b

    return Layer, set_gain(box)


def a_layer_with_decorated_methods():
    class Layer(InvertibleModule):
        function, inverse = map(torch.autocast("cpu", enabled=False), (ReadsGlobal.function, ReadsGlobal.inverse))

    return Layer, set_global


def a_layer_that_reuses_a_compiled_method():
    box = Box()

    class Layer(InvertibleModule):
        update = Opaque(lambda self, b: (self.box.gain * b).sin())

        def function(self, a, b):
            return b, a + reuse(self.update, b)

        def inverse(self, b, y):
            return y - reuse(self.update, b), b

    def build(**options):
        layer = Layer(**options)
        layer.box = box
        return layer

    return build, set_gain(box)


LAYERS = a_layer_with_a_global, a_layer_with_a_closure, a_layer_with_a_default, a_layer_with_decorated_methods


@pytest.mark.parametrize("way", [*LAYERS, a_layer_that_reuses_a_compiled_method])
def test_a_layers_own_methods_reach_a_setting(way):
    kind, change = way()
    assert_forwards_gradient(kind(check=False), change)
