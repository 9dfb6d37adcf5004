"""A replay sees the modules as forward saw them, and leaves them as it found them, wherever they keep state."""

import collections
import copy
import dataclasses
import functools
import gc
import random
import tracemalloc
import types
import weakref
from unittest import mock

import pytest
import torch
from blocks import FREEING, Plain, Rerun, Subclass, all_forms, assert_same, batch, loss, stack
from callables import PATCHES
from helpers import (
    SELECTIVE_USES_HOOKS,
    checkpoint_selectively,
    engine_runs,
    gradients,
    mlp,
    needs_torchscript,
    of_type,
    peak,
)
from programs import plain_scan
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import invtorch
from invtorch import InversionError, InvertibleModule, InvertibleSequential, invertible_checkpoint, remember, replaying
from invtorch._engine import private
from invtorch.nn import AdditiveCoupling

# Each gives a holder of one value, and functions that read and write the value.
HOLDERS = {
    "list": (lambda v: [v], lambda h: h[-1], lambda h, v: h.__setitem__(-1, v)),
    "long list": (lambda v: [0] * 500 + [v], lambda h: h[-1], lambda h, v: h.__setitem__(-1, v)),
    "growing list": (lambda v: [v], lambda h: h[-1], list.append),
    "long, growing list": (lambda v: [0] * 62 + [v], lambda h: h[-1], list.append),
    "long queue": (lambda v: [0] * 99 + [v], lambda h: h[-1], lambda h, v: (h.pop(0), h.append(v))),
    "deque": (lambda v: collections.deque([v], 2), lambda h: h[-1], collections.deque.append),
    "dict": (lambda v: {"v": v}, lambda h: h["v"], lambda h, v: h.update(v=v)),
    "list in a dict": (lambda v: {"v": [v]}, lambda h: h["v"][-1], lambda h, v: h["v"].append(v)),
    "list in a list": (lambda v: [[v]], lambda h: h[0][0], lambda h, v: h[0].__setitem__(0, v)),
    "object": (lambda v: types.SimpleNamespace(v=v), lambda h: h.v, lambda h, v: setattr(h, "v", v)),
}


class Recurrent(nn.Linear):
    def __init__(self, holder):
        super().__init__(4, 4)
        self.holder, self.state = holder, HOLDERS[holder][0](torch.zeros(6, 4))

    def forward(self, x):
        _, read, write = HOLDERS[self.holder]
        h = (super().forward(x) + read(self.state)).tanh()
        write(self.state, h.detach())
        return h


@all_forms
@pytest.mark.parametrize("holder", HOLDERS)
def test_state_that_forward_updates(form, holder):
    def program(net):
        (loss(net(batch())) + loss(net(batch()))).backward()
        loss(net(batch())).backward()
        return [HOLDERS[holder][1](each.state) for each in of_type(net, Recurrent)]

    assert_same(form, program, subnet=lambda: Recurrent(holder))


class Tunable(nn.Linear):
    scale = 1.0

    def __init__(self):
        super().__init__(4, 4)
        self.gains, self.active = [1.0], {"a"}
        self.register_buffer("temperature", torch.ones(()))

    def forward(self, x):
        return (super().forward(x) * self.scale * self.gains[0] * len(self.active) + self.temperature).tanh()


SETTINGS = {
    "a default is overridden": lambda each: setattr(each, "scale", 1.02),
    "an item of a list": lambda each: each.gains.__setitem__(0, 1.02),
    "a set": lambda each: each.active.add("b"),
    "a buffer, in place": lambda each: each.temperature.mul_(2),
    "a hook is added": lambda each: each.register_forward_hook(lambda module, inputs, output: 2 * output),
}


@all_forms
@pytest.mark.parametrize("change", SETTINGS.values(), ids=SETTINGS)
def test_a_setting_changes_between_two_forwards_and_one_backward(form, change):
    def program(net):
        first = loss(net(batch()))
        for each in of_type(net, Tunable):
            change(each)
        (first + loss(net(batch()))).backward()
        return net(batch())

    assert_same(form, program, subnet=Tunable)


class Borrower(nn.Linear):
    """It reaches a module through a `weakref.proxy`, as code does that must not register its parent."""

    def __init__(self, lender):
        super().__init__(4, 4)
        vars(self).update(lender=weakref.proxy(lender), gone=weakref.proxy(nn.Identity()))

    def forward(self, x):
        return self.lender(super().forward(x)) * self.lender[0].scale


def with_proxies(f, g):
    layer = Subclass(f, g)
    vars(layer).update(f=weakref.proxy(f), g=weakref.proxy(g))
    return layer


@pytest.mark.parametrize("form", [*FREEING, Rerun, with_proxies])
@pytest.mark.parametrize("training", [True, False])
def test_a_module_behind_a_weak_proxy(form, training):
    lenders = []

    def build():
        lenders.append(nn.Sequential(Tunable(), nn.BatchNorm1d(4)).double().train(training))
        return Borrower(lenders[-1])

    def program(net):
        own = nn.ModuleList(lenders[-6:])
        first = loss(net(batch()))
        for lender in own:
            lender[0].scale = 1.02
        (first + loss(net(batch()))).backward()
        return [each.grad for each in own.parameters()], list(own.buffers())

    assert_same(form, program, subnet=build)


def test_a_trial_run_leaves_a_module_behind_a_weak_proxy_as_it_was():
    lender = nn.Sequential(Tunable(), nn.BatchNorm1d(4)).double()
    before = copy.deepcopy(lender.state_dict())
    with engine_runs():
        result = invtorch.diagnose(stack(AdditiveCoupling, subnet=lambda: Borrower(lender)), batch())
    assert result.gradient_error < 1e-9
    assert all(each.grad is None for each in lender.parameters())
    torch.testing.assert_close(lender.state_dict(), before, rtol=0, atol=0)


class Impostor:
    """It passes for the object that it wraps, as the proxies of `wrapt` and lazy settings do."""

    def __init__(self, wrapped):
        self.wrapped = wrapped

    @property
    def __class__(self):
        return type(self.wrapped)


class Configured(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        vars(self).update(settings=Impostor({"gain": 1.0}), logger=mock.NonCallableMock(spec=nn.Linear))

    def forward(self, x):
        return super().forward(x).tanh() * self.settings.wrapped["gain"]


@all_forms
def test_objects_that_pass_for_a_dict_or_a_module(form):
    def program(net):
        first = loss(net(batch()))
        for each in of_type(net, Configured):
            each.settings.wrapped["gain"] = 1.02
        (first + loss(net(batch()))).backward()

    assert_same(form, program, subnet=Configured)


class Buffered(nn.Linear):
    """It has what a search can stumble on: empty places, a buffer that needs a gradient, and one that moves."""

    def __init__(self):
        super().__init__(4, 4)
        self.register_module("absent", None)
        self.register_buffer("nothing", None)
        self.register_buffer("calls", torch.zeros(()))
        self.register_buffer("table", torch.randn(70, 70))
        self.register_buffer("gain", torch.ones(4, dtype=torch.float64, requires_grad=True))
        self.moves = True

    def forward(self, x):
        if self.moves:
            self.calls += 1
        return (super().forward(x) * self.gain + self.calls + self.table[0, :4]).sin()


@all_forms
@pytest.mark.parametrize("moves", [True, False])
@pytest.mark.parametrize("training", [True, False])
def test_buffers_of_every_kind(form, training, moves):
    def program(net):
        for each in of_type(net.train(training), Buffered):
            each.moves = moves
        sum(loss(net(batch())) for _ in range(3)).backward()
        return [each.gain.grad for each in of_type(net, Buffered)]

    assert_same(form, program, subnet=Buffered)


class Tabled(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.register_buffer("table", torch.randn(70, 70))

    def forward(self, x):
        return (super().forward(x) + self.table[0, :4]).sin()


@all_forms
@pytest.mark.parametrize("earlier_calls", [0, 2])
@pytest.mark.parametrize("training", [True, False])
def test_a_large_buffer_that_changes_before_backward_is_named(form, training, earlier_calls):
    net = stack(form, subnet=Tabled).train(training)
    *_, y = (net(batch()) for _ in range(earlier_calls + 1))
    of_type(net, Tabled)[-1].table.add_(1e-9)
    with pytest.raises(InversionError, match="table"):
        loss(y).backward()


DTYPES = sorted({each for each in vars(torch).values() if isinstance(each, torch.dtype)}, key=str)
PUT = {
    "buffer": lambda module, tensor: module.register_buffer("packed", tensor),
    "attribute": lambda module, tensor: setattr(module, "packed", tensor),
    "frozen": lambda module, tensor: module.register_parameter("packed", nn.Parameter(tensor, requires_grad=False)),
}


class Packed(nn.Linear):
    """Holds a tensor of any dtype, as quantized layers do, and reads its bytes."""

    def forward(self, x):
        return (super().forward(x) + self.packed.view(torch.uint8).sum() / 255).sin()


@pytest.mark.parametrize("place", PUT)
@pytest.mark.parametrize("shape", [(16,), (2, 16)], ids=["vector", "matrix"])
@pytest.mark.filterwarnings("ignore:ComplexHalf support", "ignore:.*BComplex32")
def test_a_module_may_hold_any_dtype(place, shape):
    for dtype in DTYPES:
        if "qint" in str(dtype) or "quint" in str(dtype):  # which no bytes can be viewed as
            continue
        layer, x = AdditiveCoupling(Packed(4, 4)), torch.randn(6, 8, requires_grad=True)
        PUT[place](layer.f, torch.randint(2, shape, dtype=torch.uint8).view(dtype))
        expected = torch.autograd.grad(loss(x[:, :4] + layer.f(x[:, 4:])) + loss(x[:, 4:]), x)
        for training in (True, False, False):
            with engine_runs():
                torch.testing.assert_close(torch.autograd.grad(loss(layer.train(training)(x * 1)), x), expected)


def test_a_call_may_make_a_buffer_a_conjugate_view():
    class Conjugating(nn.Linear):
        def forward(self, x):
            self.adjoint.data = self.matrix.mH
            return (super().forward(x).cfloat() @ self.adjoint).real.tanh()

    layer, x = AdditiveCoupling(Conjugating(4, 4)), torch.randn(6, 8, requires_grad=True)
    for name in ("matrix", "adjoint"):
        layer.f.register_buffer(name, torch.randn(4, 4, dtype=torch.cfloat))
    with engine_runs():
        actual = torch.autograd.grad(loss(layer(x * 1)), x)
    torch.testing.assert_close(actual, torch.autograd.grad(loss(x[:, :4] + layer.f(x[:, 4:])) + loss(x[:, 4:]), x))


class Switchboard(nn.Linear):
    """Only names tell what it does. Every value is the same object."""

    def __init__(self):
        super().__init__(4, 4)
        self.on, self.off = {"sin": True, "tanh": True}, {"cos": True}
        self.doubles = True

    def forward(self, x):
        x = super().forward(x) * (1 + hasattr(self, "doubles"))
        for name in self.on:
            x = getattr(x, name)()
        return x


RENAMINGS = {
    "a key": lambda each: each.on.update(atan=each.on.pop("tanh")),
    "the order of keys": lambda each: each.on.update(sin=each.on.pop("sin")),
    "a key moves to the next dict": lambda each: each.off.update(tanh=each.on.pop("tanh"), cos=each.off.pop("cos")),
    "a key comes from the next dict": lambda each: each.on.update(cos=each.off.pop("cos")),
    "an attribute": lambda each: vars(each).update(doubled=vars(each).pop("doubles")),
}


@all_forms
@pytest.mark.parametrize("rename", RENAMINGS.values(), ids=RENAMINGS)
def test_names_change_and_values_stay(form, rename):
    def program(net):
        first = loss(net(batch()))
        for each in of_type(net, Switchboard):
            rename(each)
        second = loss(net(batch()))
        net.eval()  # so that the second call's snapshot is put back too
        (first + second).backward()
        return net(batch())

    assert_same(form, program, subnet=Switchboard)


@all_forms
@pytest.mark.parametrize("width", [8, 5000])
def test_statistics_that_a_first_call_leaves_as_they_are(form, width):
    def subnet():
        return nn.Sequential(nn.Linear(4, width, bias=False), nn.BatchNorm1d(width), nn.Linear(width, 4))

    def program(net):
        net[0](torch.zeros(2, 8, dtype=torch.float64))
        loss(net(batch())).backward()

    assert_same(form, program, subnet=subnet, depth=1)


class Drifting(nn.Linear):
    """Its buffer stays as it is at first. Then it changes in a way that no version shows, and then it is replaced."""

    def __init__(self):
        super().__init__(4, 4)
        self.register_buffer("shift", torch.ones(4))
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        y = (super().forward(x) + self.shift).tanh()
        self.calls.data += 1
        if self.calls in (3, 5):
            self.shift.data += 1
        elif self.calls == 4:
            self.shift = self.shift / 2
        return y


@all_forms
@pytest.mark.parametrize("subnet", [Drifting, lambda: nn.Sequential(Drifting(), Drifting())])
def test_each_call_copies_the_buffers_as_they_are_by_then(form, subnet):
    def program(net):
        for _ in range(3):
            (loss(net(batch())) + loss(net(batch()))).backward()

    assert_same(form, program, subnet=subnet)


class Aligned(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(4)

    def forward(self, x):
        return (x - self.norm.running_mean).sin() + self.norm(x)


class AlignedByProperty(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(4)

    @property
    @torch.no_grad()
    def mean(self):
        return self.norm.running_mean.clone()

    def forward(self, x):
        return (x - self.mean).sin() + self.norm(x)


def hooked_norm():
    norm = nn.BatchNorm1d(4)
    norm.register_forward_pre_hook(lambda norm, args: (args[0] * norm.running_var.sqrt()).sin())
    return norm


def scaled_by_variance(norm, x):
    return super(nn.BatchNorm1d, norm).forward((x * norm.running_var.sqrt()).sin())


def aligned_with_first(net, x):
    return (x - net[0].running_mean).sin() + net[0](x)


@all_forms
@pytest.mark.parametrize("patch", PATCHES)
@pytest.mark.parametrize("is_on_the_norm", [False, True])
def test_a_forward_that_replaces_pytorchs_own_reads_the_statistics(form, patch, is_on_the_norm, patch_forward):
    def subnet():
        net = nn.Sequential(nn.BatchNorm1d(4))
        module, forward = (net[0], scaled_by_variance) if is_on_the_norm else (net, aligned_with_first)
        patch(module, forward, patch_forward)
        return net

    def program(net):
        for _ in range(2):
            loss(functools.reduce(lambda x, layer: layer(x), net, batch())).backward()  # not by a patched class

    assert_same(form, program, subnet=subnet)


@all_forms
@pytest.mark.parametrize("subnet", [Aligned, AlignedByProperty, hooked_norm])
def test_other_code_reads_the_statistics_of_batch_norm(form, subnet):
    assert_same(form, lambda net: (loss(net(batch())) + loss(net(batch()))).backward(), subnet=subnet)


def adapt(norm, args):
    """Moves the statistics, but not their versions."""
    nn.functional.batch_norm(args[0].detach(), norm.running_mean, norm.running_var, training=True)


class Adapting(Aligned):
    def forward(self, x):
        nn.functional.batch_norm(x.detach(), self.norm.running_mean, self.norm.running_var, training=True)
        return self.norm(x).sin()


def adapting_by_a_hook():
    (norm := nn.BatchNorm1d(4)).register_forward_pre_hook(adapt)
    return nn.Sequential(norm, nn.Tanh())


@all_forms
@pytest.mark.parametrize("subnet", [Adapting, adapting_by_a_hook])
def test_other_code_updates_the_statistics_of_batch_norm_in_evaluation(form, subnet):
    def program(net):
        for _ in range(3):
            loss(net.eval()(batch())).backward()

    assert_same(form, program, subnet=subnet)


class Dilated(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.steps = {1, 3, 9, 27}
        self.steps.update(range(100))
        self.steps -= set(range(100)) - {1, 3, 9, 27}  # so a new set of these has another order

    def forward(self, x):
        return sum((super(Dilated, self).forward(x) * step).sin() / step for step in self.steps).sin().sin().sin().sin()


@all_forms
def test_a_set_keeps_its_order(form):
    assert list(steps := Dilated().steps) != list(set(list(steps)))
    assert_same(form, lambda net: loss(net(batch())).backward(), subnet=Dilated)


class Simulation(nn.Module):
    """It has no `inverse`, so only the parts that its methods name are searched."""

    def __init__(self):
        super().__init__()
        self.rate, self.log = nn.Parameter(torch.rand(4)), []

    def step(self, h, x=None):
        if not hasattr(self, "offset"):
            self.offset = random.random()
        self.count = self.count + 1 if hasattr(self, "count") else 1
        return h + self.rate.sin() + self.offset, (h * self.count).sin()

    def logged_step(self, h, x=None):
        self.log.append(None)
        return h + self.rate.sin() + self.offset, h.sin()

    def back(self, h, x=None):
        return h - self.rate.sin() - self.offset

    def lossy_step(self, h, x):
        if not replaying():
            self.log.append(h[0].item())
        return torch.cat([h[1:] + self.rate[1:], h[:1] * 0]), h.sin()

    def lossy_back(self, h, x):
        return torch.cat([h.new_tensor([self.log[x]]), h[:-1] - self.rate[1:]])


@pytest.mark.parametrize(("step", "back"), [("step", "back"), ("logged_step", "back"), ("lossy_step", "lossy_back")])
def test_a_loop_over_methods_that_add_attributes_or_append_to_a_list(step, back):
    def outcome(run):
        torch.manual_seed(0)
        random.seed(0)
        model = Simulation().double()
        if step != "step":
            model.offset = 1
        ys = run(getattr(model, step), getattr(model, back), model.rate * 1, torch.arange(50), tolerance=None)[1]
        ys.sum().backward()
        return model.rate.grad, len(model.log), getattr(model, "count", 0), random.random()

    with engine_runs(fallback=step == "step") as log:  # a turn that adds an attribute is plain autograd
        actual = outcome(invtorch.scan)
    assert log.refilled and len(log.fallbacks) <= 1
    torch.testing.assert_close(actual, outcome(plain_scan))


class Logging(InvertibleModule):
    def function(self, x):
        self.log.append(None)
        return x.sinh()

    def inverse(self, y):
        return y.asinh()


def test_a_long_log_is_not_copied_for_each_call():
    def kept_bytes(length):
        layer = Logging()
        layer.log = [None] * length
        tracemalloc.start()
        try:
            y = InvertibleSequential(*[layer] * 50)(batch() / 100)
            return tracemalloc.get_traced_memory()[0]
        finally:
            tracemalloc.stop()
            y.sum().backward()
            assert len(layer.log) == length + 50

    with engine_runs():
        kept_bytes(100)
    assert kept_bytes(10_000) - kept_bytes(100) < 4 * 8 * 10_000  # four copies


@pytest.mark.parametrize("invertible", [True, False])
def test_a_choice_from_python_that_the_function_stores_for_its_inverse(invertible):
    class Shuffle(InvertibleModule):
        def function(self, x):
            self.order = torch.tensor(random.sample(range(8), 8))
            return x.sinh()[:, self.order]

        def inverse(self, y):
            return y[:, self.order.argsort()].asinh()

    layer, x, weights = Shuffle(invertible), batch(), batch(requires_grad=False)
    with engine_runs():
        (layer(x * 1) * weights).sum().backward()
    torch.testing.assert_close(x.grad, x.cosh() * weights[:, layer.order.argsort()])


@pytest.mark.cpu_only  # an accelerator also holds each step's checks
def test_batch_norm_keeps_no_copies():
    def peak_at(depth):
        net = InvertibleSequential(*(AdditiveCoupling(mlp(256, nn.BatchNorm1d(512))) for _ in range(depth)))
        return peak(lambda: net(torch.randn(4, 512)).sum().backward())

    assert peak_at(30) <= peak_at(3)


@dataclasses.dataclass(slots=True)
class Box:
    net: object


REGISTRY = {}


class Hiding(nn.Module):
    """Calls a module that is not among its children."""

    def __init__(self, hide, net):
        super().__init__()
        self.get = hide(net)

    def forward(self, x):
        return (REGISTRY[self.get] if isinstance(self.get, str) else self.get())(x)


@all_forms
@pytest.mark.parametrize(
    "hide",
    [
        weakref.ref,
        lambda net: lambda box=Box(net): box.net,  # noqa: B008
        lambda net: lambda rows=((((net,),),),): rows[0][0][0][0],
        lambda net: REGISTRY.update({str(id(net)): net}) or str(id(net)),
    ],
)
def test_a_module_is_found_when_it_is_called(form, hide):
    hidden = []

    def subnet():
        hidden.append(mlp(4, nn.BatchNorm1d(8), nn.Dropout()).double())
        return Hiding(hide, hidden[-1])

    def program(net):
        own = nn.ModuleList(hidden[-6:])
        y = net(batch())
        own.eval()
        loss(y).backward()
        return gradients(own), list(own.buffers())

    assert_same(form, program, subnet=subnet)


class Hooking(nn.Sequential):
    def forward(self, x):
        with self[0].register_forward_hook(lambda module, inputs, output: output.sin()):
            return super().forward(x)


@all_forms
def test_a_hook_that_lives_only_during_the_call(form):
    assert_same(form, lambda net: loss(net(batch())).backward(), subnet=lambda: Hooking(*mlp(4)))


class GrowingTable(nn.Linear):
    """As a rotary embedding that fills its cache in place, as far as the longest input so far."""

    def __init__(self):
        super().__init__(4, 4)
        self.filled = 0
        self.register_buffer("table", torch.zeros(64, 4))

    def forward(self, x):
        if len(x) > self.filled:
            self.table[: len(x)], self.filled = torch.arange(len(x))[:, None], len(x)
        return super().forward(x) * self.table[: len(x)].cos()


@all_forms
def test_a_cache_that_grows_before_backward_is_named_with_a_fix_that_works(form):
    def program(net, lengths):
        net(torch.randn(lengths[0], 8).double())
        sum(loss(net(torch.randn(length, 8).double())) for length in lengths[1:]).backward()

    with pytest.raises(InversionError, match=r"`table`.*cache that grows.*longest input"):
        program(stack(form, subnet=GrowingTable), [6, 6, 9])
    assert_same(form, lambda net: program(net, [9, 6, 9]), subnet=GrowingTable)


@all_forms
def test_a_hook_that_catches_an_activation_skips_the_replay(form):
    """As in Grad-CAM, which asks for the gradient of what it has caught."""

    def program(net):
        caught = []

        def hook(module, inputs, output):
            if not replaying():
                output.retain_grad()
                caught.append(output)

        with of_type(net, nn.Linear)[2].register_forward_hook(hook):
            y = net(batch())
        loss(y).backward()
        return [each.grad for each in caught]

    assert_same(form, program)


@all_forms
@pytest.mark.parametrize("fault", ["raises", "saves less"])
def test_a_replay_that_fails_says_if_it_has_run_a_hook(form, fault):
    def message(register):
        net, gains = stack(form), iter([torch.ones(1)])

        def scale(x):
            gain = next(gains) if fault == "raises" else next(gains, None)
            return x if gain is None else x * gain

        register(of_type(net, nn.Tanh)[0], scale)
        with pytest.raises(InversionError) as caught:
            loss(net(batch())).backward()
        return str(caught.value)

    assert "hooks" in message(lambda module, scale: module.register_forward_hook(lambda _, __, y: scale(y)))
    assert "hooks" not in message(lambda module, scale: setattr(module, "forward", scale))


@all_forms
def test_a_global_hook_that_is_gone_by_backward(form):
    def program(net):
        def hook(module, inputs, output):
            return output.sin() if type(module) is nn.Tanh else None

        with nn.modules.module.register_module_forward_hook(hook):
            y = net(batch())
        loss(y).backward()

    assert_same(form, program)


@all_forms
@pytest.mark.filterwarnings("ignore")
def test_adapters_are_switched_between_forwards(form):
    peft = pytest.importorskip("peft")

    def program(net):
        names = [name for name, each in net.named_modules() if type(each) is nn.Linear]
        config = peft.LoraConfig(r=2, target_modules=names, init_lora_weights=False)
        model = peft.get_peft_model(net, config, adapter_name="a", autocast_adapter_dtype=False)
        model.add_adapter("b", config)
        model.double()
        total = loss(model(batch()))
        model.set_adapter("b")
        total = total + loss(model(batch()))
        with model.disable_adapter():
            total = total + loss(model(x := batch()))
        total.backward()
        return x.grad

    assert_same(form, program)


class SwapFunction(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        return (torch.sigmoid if func is torch.tanh else func)(*args, **(kwargs or {}))


class SwapOperator(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return func(1.03 * args[0]) if func is torch.ops.aten.tanh.default else func(*args, **(kwargs or {}))


@all_forms
@pytest.mark.parametrize("mode", [SwapFunction, SwapOperator])
@pytest.mark.parametrize("around", ["forward", "backward", "both"])
def test_a_mode(form, mode, around):
    def program(net):
        with mode() if around != "backward" else torch.enable_grad():
            value = loss(net(batch()))
            if around == "both":
                return value.backward()
        with mode() if around == "backward" else torch.enable_grad():
            return value.backward()

    assert_same(form, program)


def test_the_default_device():
    x, seen = batch(), []
    function = lambda x: seen.append(torch.empty(0).device.type) or (2 * x).sinh()  # noqa: E731
    with torch.device("meta"):
        y = invertible_checkpoint(function, lambda y: y.asinh() / 2, x)
    y.sum().backward()
    assert seen == ["meta", "meta"]
    torch.testing.assert_close(x.grad, 2 * (2 * x).cosh())


@all_forms
@pytest.mark.parametrize("when", ["never", "before", "between"])
@needs_torchscript
@pytest.mark.filterwarnings("ignore:`torch.jit")
def test_torchscript_that_gets_optimised(form, when):
    def program(net):
        def optimise():
            for each in [each for each in net.modules() if hasattr(each, "f")] * 3:
                each.f(torch.ones(6, 4, dtype=torch.float64, requires_grad=True))

        for _ in range(3):
            optimise() if when == "before" else None
            y = net(batch())
            optimise() if when == "between" else None
            loss(y).backward()

    layers = lambda: (nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4), nn.Sigmoid())  # noqa: E731
    assert_same(form, program, subnet=lambda: torch.jit.script(nn.Sequential(*layers())))


class Standardise(InvertibleModule):
    def __init__(self, place):
        super().__init__()
        self.gain, self.place = nn.Parameter(torch.ones(8)), place
        for name in ("mean", "std"):
            if place == "buffers":
                self.register_buffer(name, torch.ones(8))
            elif place == "frozen rows":
                self.register_parameter(name, nn.Parameter(torch.ones(1, 8), requires_grad=False))

    def function(self, x):
        mean, std = x.mean(0), x.std(0)
        if self.place == "buffers":
            self.mean.copy_(mean.detach()), self.std.copy_(std.detach())
        elif self.place == "frozen rows":
            self.mean.data.copy_(mean.detach()), self.std.data.copy_(std.detach())
        else:
            self.mean, self.std = mean, std
        return (x - mean) / std * self.gain

    def inverse(self, y):
        return y / self.gain * self.std + self.mean


@pytest.mark.parametrize("place", ["attributes", "buffers", "frozen rows"])
def test_an_inverse_reads_what_its_function_stored(place):
    layers = [Standardise(place).double() for _ in range(2)]
    net, batches = InvertibleSequential(layers[0], invtorch.nn.LeakyReLU(0.5), *layers), [batch(), batch()]

    def plain(x):
        for index, layer in enumerate([layers[0], *layers]):
            x = (x - x.mean(0)) / x.std(0) * layer.gain
            x = nn.functional.leaky_relu(x, 0.5) if index == 0 else x
        return x

    leaves = [*batches, *(layer.gain for layer in layers)]
    with engine_runs():
        actual = torch.autograd.grad(sum(loss(net(x)) for x in batches), leaves)
    torch.testing.assert_close(actual, torch.autograd.grad(sum(loss(plain(x)) for x in batches), leaves))


@all_forms
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_inside_a_subnetwork_has_an_invertible_layer(form, reentrant):
    class Checkpointed(nn.Module):
        def __init__(self, inner):
            super().__init__()
            self.inner = inner(mlp(2), mlp(2))

        def forward(self, x):
            return checkpoint(lambda x: self.inner(x.sin()).tanh(), x, use_reentrant=reentrant)

    def run(form, inner):
        torch.manual_seed(0)
        net = stack(form, 2, lambda: Checkpointed(inner))
        loss(net(batch())).backward()
        return gradients(net)

    with engine_runs():
        torch.testing.assert_close(run(form, AdditiveCoupling), run(Plain, Plain))


class Selective(nn.Sequential):
    def forward(self, x):
        return checkpoint_selectively(super().forward, x, [torch.ops.aten.addmm.default], uses_hooks=True)


@all_forms
def test_a_selective_checkpoint_inside_a_subnetwork(form):
    assert_same(form, lambda net: loss(net(batch())).backward(), subnet=lambda: Selective(mlp(4, nn.Dropout())))


@pytest.mark.skipif(not SELECTIVE_USES_HOOKS, reason="this PyTorch's selective checkpoint passes by the hooks")
def test_what_a_selective_checkpoint_saves_is_dropped():
    def peak_at(depth):
        net, x = stack(AdditiveCoupling, depth, lambda: Selective(mlp(4))), torch.randn(4096, 8, dtype=torch.float64)
        return peak(lambda: loss(net(x.clone())).backward())

    assert peak_at(8) < 1.05 * peak_at(4)


def selectively_around(net, uses_hooks):
    saved = [torch.ops.aten.addmm.default]
    loss(checkpoint_selectively(lambda x: net(x * 1).sin(), batch(), saved, uses_hooks)).backward()


@all_forms
def test_a_selective_checkpoint_around_the_layers(form):
    assert_same(form, lambda net: selectively_around(net, uses_hooks=False))


@all_forms
@pytest.mark.skipif(not SELECTIVE_USES_HOOKS, reason="this PyTorch's selective checkpoint passes by the hooks")
def test_one_that_uses_the_hooks_is_named(form):
    with pytest.raises(InversionError, match="respect_saved_tensors_hooks=False"):
        selectively_around(stack(form), uses_hooks=True)


def test_a_replay_inside_torch_dispatch_is_named():
    class Reading(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            return y.grad_fn._saved_self

    y = invertible_checkpoint(lambda x: x.exp().log1p(), lambda y: y.expm1().log(), batch() * 1)
    with pytest.raises(InversionError, match="inside `__torch_dispatch__`"), Reading():
        y.neg()


def test_the_error_of_an_inverse_is_shown_below_autograd_too():
    def inverse(y):
        raise ValueError("its own message")

    y = invertible_checkpoint(torch.sinh, inverse, x := batch() * 1)
    with pytest.raises(InversionError, match="its own message"):
        torch.vmap(torch.sin)(x)
    del y


@all_forms
def test_weights_are_loaded_by_swapping_after_a_step_in_evaluation_mode(form, monkeypatch):
    def program(net):
        loss(net.eval()(batch())).backward()
        net.load_state_dict({name: each + 1 for name, each in net.state_dict().items()})
        loss(net(batch())).backward()

    monkeypatch.setattr(torch.__future__, "_swap_module_params_on_conversion", True)
    assert_same(form, program, subnet=lambda: mlp(4, nn.BatchNorm1d(8)))


class Auxiliary(nn.Linear):
    def forward(self, x, losses):
        y = super().forward(x).tanh()
        losses.append(y.square().mean())
        return y


@all_forms
def test_auxiliary_losses_in_a_list_that_is_passed_as_context(form):
    def program(net):
        h, losses = batch(), []
        for block in net:
            h = block(h, losses=losses)
        (loss(h) + sum(losses)).backward()
        return len(losses)

    assert_same(form, program, subnet=lambda: Auxiliary(4, 4), depth=40)


@pytest.mark.parametrize("subnet", [lambda: mlp(4), Drifting])
def test_a_model_goes_as_soon_as_it_is_dropped(subnet):
    """The mock holds on to the finished pass, as a device's autograd thread does for a moment."""
    net = stack(Subclass, subnet=subnet)
    with mock.patch.object(private, "after_backward", wraps=private.after_backward) as after_backward:
        loss(net(batch())).backward()
    assert after_backward.called
    links = [weakref.ref(each) for each in (*net.modules(), *net.parameters())]
    gc.disable()
    try:
        del net
        assert not any(link() is not None for link in links)
    finally:
        gc.enable()


class Keeping(nn.Linear):
    def forward(self, x):
        self.last = super().forward(x).tanh()
        return self.last


@all_forms
def test_a_model_that_holds_a_tensor_of_its_graph_goes_after_backward(form):
    net = stack(form, subnet=lambda: Keeping(4, 4))
    with engine_runs():
        loss(net(batch())).backward()
    links = [weakref.ref(each) for each in net.parameters()]
    del net
    gc.collect()
    assert not any(link() is not None for link in links)


# `replaying` and `remember`

LOG = []


class Noting(nn.Linear):
    def forward(self, x):
        LOG.append(replaying())
        return super().forward(x)


@all_forms
def test_replaying(form):
    LOG.clear()
    loss(stack(form, 1, lambda: Noting(4, 4))(batch())).backward()
    assert LOG == [False, False, True, True] and not replaying()


class Routed(nn.Linear):
    def forward(self, x):
        scores = super().forward(x)
        gain = remember(random.uniform, 1, 2)
        values, indices = remember(lambda: (scores + torch.rand_like(scores)).topk(2))
        shift = remember(torch.ones, (), dtype=torch.long)
        shift += 1
        return nn.functional.dropout(scores.gather(1, (indices + shift).repeat(1, 2) % 4).sin()) * gain * values[:, :1]


@all_forms
def test_remember(form):
    def program(net):
        random.seed(0)
        value = loss(net(batch()))
        value.backward(retain_graph=True)
        value.backward()
        return random.random()

    assert_same(form, program, subnet=lambda: Routed(4, 4))


def test_remember_is_a_plain_call_elsewhere():
    assert remember(lambda a, b: a - b, 3, b=1) == 2


@pytest.mark.parametrize("is_remembered", [False, True])
def test_a_choice_that_flips_asks_for_remember(is_remembered):
    turns = iter([True, False])

    def function(x):
        is_first = remember(next, turns) if is_remembered else next(turns)
        return (2 * x).sin() if is_first else -2 * x

    y = invertible_checkpoint(function, None, x := batch(), keep_input=True)
    if is_remembered:
        y.sum().backward()
        torch.testing.assert_close(x.grad, 2 * (2 * x).cos())
    else:
        with pytest.raises(InversionError, match="wrap that in `remember`"):
            y.sum().backward()


@all_forms
@pytest.mark.parametrize(
    "draw",
    [lambda y: remember(y.argmax, 1)[:, None], lambda y: remember(functools.partial(random.uniform, 1), 2)],
    ids=["method of an activation", "partial"],
)
def test_remember_takes_callables_that_are_new_in_each_call(form, draw):
    class Drawing(nn.Linear):
        def forward(self, x):
            y = super().forward(x)
            return (y * draw(y)).sin()

    def program(net):
        random.seed(0)
        loss(net(batch())).backward()

    assert_same(form, program, subnet=lambda: Drawing(4, 4))


class Rescaling(nn.Linear):
    is_ready = False

    def forward(self, x):
        if not self.is_ready:
            self.weight.data.mul_(0.1)
            self.is_ready = True
        return super().forward(x).tanh()


@all_forms
def test_code_that_runs_once_is_not_replayed(form):
    def program(net):
        for _ in range(2):
            loss(net(batch())).backward()
        return list(net.parameters())

    assert_same(form, program, fallback=True, subnet=lambda: Rescaling(4, 4))


@all_forms
def test_a_parameter_is_replaced_by_an_equal_one(form):
    def program(net):
        loss(net(batch())).backward()
        net.load_state_dict(copy.deepcopy(net.state_dict()), assign=True)
        y = net(batch())
        net.eval()
        loss(y).backward()

    assert_same(form, program, subnet=nn.PReLU)


def collect_incrementally():
    """As Python 3.14.0 does. It gets to every object in the end, but announces no full collection."""
    for _ in range(1000):
        gc.collect(0)
    callbacks = gc.callbacks.copy()
    gc.callbacks.clear()
    try:
        gc.collect()
    finally:
        gc.callbacks += callbacks


@pytest.mark.parametrize("collect", [gc.collect, collect_incrementally])
@pytest.mark.parametrize("tie", ["hook", "parametrization"])
def test_a_model_that_refers_to_itself_is_collected(tie, collect):
    net = stack(Subclass)
    if tie == "hook":
        net[0].f[0].weight.register_hook(lambda grad, net=net: None)
    else:
        nn.utils.parametrizations.weight_norm(net[0].f[0])
    loss(net(batch())).backward()
    link = weakref.ref(net[0].f[0])
    del net
    collect()
    assert link() is None
