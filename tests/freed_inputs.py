"""What users do to a freed input. A fault here is a segfault, so `test_freed.py` runs this in a child."""

import copy
import gc
import io
import itertools
import pickle
import queue
import sys
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from blocks import Plain, Subclass, assert_same, batch, freeing_forms, loss, stack
from helpers import is_freed
from torch import nn
from torch.utils.checkpoint import checkpoint

import invtorch
from invtorch._engine.basics.settings import generators


class PassThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x


class Tagged(torch.Tensor):
    pass


def saved_and_loaded(x):
    file = io.BytesIO()
    torch.save(x, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def assigned_to_data(x):
    other = torch.zeros(6, 8, dtype=x.dtype)
    other.data = x
    return other + 0


def used_as_gradient(x):
    leaf = torch.zeros(6, 8, dtype=x.dtype, requires_grad=True)
    (leaf * 1).backward(x)
    return leaf.grad


def assigned_to_items(x):
    other = torch.zeros(6, 8, dtype=x.dtype)
    other[:] = x
    return other


def read_in_inference_mode(x):
    with torch.inference_mode():
        return x + 0


def read_under_autocast(x):
    with torch.autocast(x.device.type, torch.bfloat16):
        return x + 0


def constructed(x):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "To copy construct")
        return torch.tensor(x)


READS = {
    "add": lambda x: x + 0,
    "index": lambda x: x[torch.arange(6)],
    "iterate": lambda x: torch.stack(list(x)),
    "cat": lambda x: torch.cat([x[:0], x]),
    "keyword": lambda x: torch.add(torch.zeros(1), other=x),
    "clone": torch.clone,
    "copy": copy.copy,
    "deepcopy": copy.deepcopy,
    "pickle": lambda x: pickle.loads(pickle.dumps(x)),
    "save": saved_and_loaded,
    "numpy": lambda x: torch.from_numpy(x.numpy()),
    "asarray": lambda x: torch.from_numpy(np.asarray(x)),
    "dlpack": torch.from_dlpack,
    "tolist": lambda x: torch.tensor(x.tolist(), dtype=x.dtype),
    "data": lambda x: x.data,
    "transpose": lambda x: x.T.T,
    "share": lambda x: x.share_memory_(),
    "parameter": lambda x: nn.Parameter(x).detach(),
    "subclass": lambda x: x.as_subclass(Tagged).as_subclass(torch.Tensor),
    "tensor": constructed,
    "as_tensor": lambda x: torch.as_tensor(x, dtype=torch.complex128).real,
    "variable": lambda x: torch.autograd.Variable(x) + 0,
    "function": lambda x: PassThrough.apply(x) + 0,
    "vmap": torch.vmap(torch.clone),
    "func.grad": torch.func.grad(lambda x: x.square().sum() / 2),
    "set data": assigned_to_data,
    "set items": assigned_to_items,
    "gradient": used_as_gradient,
    "inference": read_in_inference_mode,
    "autocast": read_under_autocast,
}


@freeing_forms
@pytest.mark.parametrize("read", READS.values(), ids=READS)
def test_a_read_gives_the_values_and_training_goes_on(form, read, device):
    if device.type != "cpu" and read in (READS["numpy"], READS["asarray"]):
        pytest.skip("NumPy reads only the CPU's memory")
    if device.type == "simulated" and read is READS["dlpack"]:
        pytest.skip("the simulated device has no DLPack")

    def program(net):
        x = batch(requires_grad=False)
        y = net(x)
        assert is_freed(x) == (type(net[0]).__name__ != "Plain")
        values = read(x)
        assert type(values) is type(x) is torch.Tensor
        loss(y).backward()
        return values

    assert_same(form, program, subnet=lambda: nn.Sequential(nn.Linear(4, 4), nn.Dropout(), nn.Tanh()))


@freeing_forms
def test_print_shows_the_values_and_queries_do_not_rebuild(form):
    x = batch()
    text = repr(x)
    y = stack(form)(x)
    assert (x.shape, x.dtype, x.device.type, len(x), x.grad, x.is_leaf) == (
        y.shape,
        y.dtype,
        y.device.type,
        6,
        None,
        True,
    )
    assert x in {x} and not x.retains_grad and is_freed(x)
    assert repr(x) == text


def test_the_raw_pointer_is_refused_rather_than_null():
    x = batch(requires_grad=False)
    values = x.clone()
    y = stack(Subclass)(x)
    try:
        copied = torch.from_dlpack(torch.utils.dlpack.to_dlpack(x))
    except RuntimeError as error:
        assert "data pointer" in str(error)
    else:
        torch.testing.assert_close(copied, values)
    loss(y).backward()


@freeing_forms
@pytest.mark.parametrize(
    "model",
    [
        lambda net, h: net(h) + h,
        lambda net, h: h.exp().sum() + net(h),
        lambda net, h: net(h) * h.sin(),
        lambda net, h: net(h.tanh()),
        lambda net, h: net(h) + net(h),
        lambda net, h: net[2](net[1](k := net[0](h)) + k) + k,
        lambda net, h: net[1](net[0](h).sigmoid()),
        lambda net, h: (v := h[:, :2]).sum() * 0 + net(h)[:, :2] + v,
        lambda net, h: (d := h.detach(), net(h) + d)[1],
        lambda net, h: net(h.t().contiguous().t()),
    ],
)
def test_the_input_is_used_elsewhere(form, model):
    def program(net):
        x = batch()
        loss(model(net, x * 2)).backward()
        return x.grad

    assert_same(form, program)


OWNED = {
    "slice": lambda: torch.randn(20, 8)[2:8],
    "columns": lambda: torch.randn(6, 20)[:, 2:10],
    "parameter": lambda: nn.Parameter(torch.randn(6, 8)),
    "view of a parameter": lambda: nn.Parameter(torch.randn(48)).view(6, 8),
    "view made without gradients": lambda: torch.no_grad()(lambda x: x[:])(torch.randn(6, 8, requires_grad=True)),
    "numpy": lambda: torch.from_numpy(np.linspace(0, 1, 48, dtype="float32").reshape(6, 8)),
    "shared": lambda: torch.randn(6, 8).share_memory_(),
    "expanded": lambda: torch.randn(1, 8).expand(6, 8),
    "empty": lambda: torch.randn(0, 8),
}


@freeing_forms
@pytest.mark.parametrize("make", OWNED.values(), ids=OWNED)
def test_storage_that_is_not_ours_is_untouched(form, make, device):
    if device.type != "cpu" and make in (OWNED["numpy"], OWNED["shared"]):
        pytest.skip("only the CPU's memory is shared in this way")

    def program(net):
        x = make()
        values, size = x.detach().clone(), x.untyped_storage().nbytes()
        y = net(x)
        assert x.untyped_storage().nbytes() == size
        loss(y).backward()
        assert torch.equal(x, values)
        return y

    assert_same(form, program, 1e-5, dtype=torch.float32)


@freeing_forms
def test_a_view_is_freed_only_if_nobody_holds_its_base(form):
    net = stack(form)
    base = torch.randn(48, dtype=torch.float64)
    held, loose = base.view(6, 8), torch.randn(48, dtype=torch.float64).view(6, 8)
    values = loose.clone()
    y = net(held) + net(loose)
    assert not is_freed(base) and is_freed(loose)
    loss(y).backward()
    torch.testing.assert_close(loose, values)


def test_the_output_of_a_linear_layer_on_a_sequence_is_freed():
    h = nn.Linear(3, 4)(torch.randn(2, 5, 3))
    y = invtorch.InvertibleLinear(4, 4)(h)
    assert is_freed(h)
    y.sum().backward()
    assert not is_freed(h)


def test_one_tensor_twice():
    x = batch()
    layer = invtorch.nn.AdditiveCoupling(torch.sin, torch.cos)
    h = x * 1
    y1, y2 = layer(h, h)
    expected = torch.autograd.grad(loss((x + x.sin()) * (x + (x + x.sin()).cos())), x)
    torch.testing.assert_close(torch.autograd.grad(loss(y1 * y2), x), expected)


@pytest.mark.parametrize("function", [lambda x: x, torch.t, lambda x: x.flip(0).flip(0).view(6, 8)])
def test_a_function_returns_its_input_or_a_view(function):
    x = batch()
    y = invtorch.invertible_checkpoint(function, function, x * 1)
    loss(y).backward()
    torch.testing.assert_close((y, x.grad), (function(x), x.cos()))


@freeing_forms
def test_the_batch_outlives_an_optimizer_step_with_no_backward(form):
    net = stack(form)
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
    loss(net(batch())).backward()
    x = batch(requires_grad=False)
    values = x.clone()
    net(x)
    assert is_freed(x)
    optimizer.step()
    torch.testing.assert_close(x, values)


@freeing_forms
def test_a_batch_that_cannot_be_rebuilt_says_why(form):
    net, x = stack(form), batch()
    net(x)
    with torch.no_grad():
        next(net.parameters()).add_(1)
    with pytest.raises(invtorch.InversionError, match="`weight`, which the layer uses, was modified"):
        x + 1


@freeing_forms
def test_rounding_does_not_pile_up_in_one_batch(form):
    net, x = stack(form, dtype=torch.float32), batch(False, torch.float32)
    optimizer = torch.optim.SGD(net.parameters(), lr=1e-3)
    after_steps = []
    for _ in range(30):
        optimizer.zero_grad()
        loss(net(x)).backward()
        optimizer.step()
        after_steps.append(x.clone())
    assert torch.equal(after_steps[0], after_steps[-1])


@freeing_forms
@pytest.mark.parametrize(
    "hooks",
    [torch.autograd.graph.save_on_cpu, lambda: torch.autograd.graph.saved_tensors_hooks(lambda t: t, lambda t: t)],
)
def test_other_hooks_hold_the_input(form, hooks):
    def program(net):
        x = batch()
        h = x * 2
        with hooks():
            side = loss(h)
            y = net[0](h)
        y = net[1:](y)
        side.backward(retain_graph=True)
        loss(y).backward()
        return x.grad

    assert_same(form, program)


@freeing_forms
@pytest.mark.parametrize("reentrant", [False, True])
def test_inside_and_beside_torch_checkpoint(form, reentrant):
    def program(net):
        x = batch()
        h = net[0](x * 2)
        side = checkpoint(torch.cos, h, use_reentrant=reentrant)
        loss(checkpoint(net[2], net[1](h), use_reentrant=reentrant) + side).backward()
        return x.grad

    assert_same(form, program)


@freeing_forms
def test_a_freed_tensor_as_context_or_in_a_closure(form):
    def program(net):
        x = batch()
        h, k = x * 2, x * 3
        y = net[0](h) + net[1](k)
        y = invtorch.invertible_checkpoint(lambda a, c: a + c.sin() * k, lambda a, c: a - c.sin() * k, y, c=h)
        loss(y + net[2](k)).backward()
        return x.grad

    assert_same(form, program)


def interrupted(step, count):
    """Raises KeyboardInterrupt at the `count`-th place in the library where Python could. False if there is none."""
    places = itertools.count(1)

    def profile(frame, event, argument):
        if event in ("call", "c_return") and "invtorch" in frame.f_code.co_filename and next(places) == count:
            raise KeyboardInterrupt

    sys.setprofile(profile)
    try:
        step()
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
    return next(places) > count  # Python ignores an interrupt in a finalizer.


@pytest.mark.parametrize("form", [Subclass, invtorch.nn.AdditiveCoupling])
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_ctrl_c_at_any_moment_leaves_the_batch_and_the_model_usable(form):
    net, values = stack(form, 1, lambda: nn.Linear(4, 4)), batch(requires_grad=False)
    expected = torch.autograd.grad(loss(Plain(net[0].f, net[0].g)(values)), list(net.parameters()))

    def trial(count):
        x = values.clone()
        was_interrupted = interrupted(lambda: loss(net(x)).backward(), count)
        torch.testing.assert_close(x, values)
        y = net(x := values.clone())
        assert is_freed(x)
        torch.testing.assert_close(torch.autograd.grad(loss(y), list(net.parameters())), expected)
        return was_interrupted

    assert len(list(itertools.takewhile(trial, itertools.count(1)))) > 300


def stepped_through(step, first):
    """Prints each tensor among the library's variables, as a debugger does, from the `first` line that it reaches."""
    lines = itertools.count()

    def trace(frame, event, argument):
        if not frame.f_code.co_filename.endswith(("edge.py", "freed.py", "trap.py")):
            return None
        if frame.f_code.co_name in ("drop_inputs", "__init__", "decoy", "refill", "restore") and next(lines) >= first:
            for value in list(frame.f_locals.values()):
                if isinstance(value, torch.Tensor):
                    repr(value)
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        step()
    finally:
        sys.settrace(before)
    return next(lines) > first


@pytest.mark.parametrize("form", [Subclass, invtorch.nn.AdditiveCoupling])
def test_a_debugger_may_show_the_variables_while_a_batch_is_freed_or_refilled(form):
    net, values = stack(form, 1, lambda: nn.Linear(4, 4)), batch(requires_grad=False)
    expected = torch.autograd.grad(loss(Plain(net[0].f, net[0].g)(values)), list(net.parameters()))

    def trial(first):
        x, found = values.clone(), []
        has_looked = stepped_through(lambda: found.extend(torch.autograd.grad(loss(net(x)), net.parameters())), first)
        torch.testing.assert_close((x, found), (values, expected))
        return has_looked

    assert len(list(itertools.takewhile(trial, itertools.count()))) > 50


@pytest.mark.parametrize("is_view", [False, True])
def test_a_hunt_for_nans_among_all_objects_meets_no_empty_storage(is_view):
    net, values = stack(Subclass, 1), batch(requires_grad=False)
    x = values.flatten().clone().view_as(values) if is_view else values.clone()
    y, storage = net(x), x.untyped_storage()
    for each in gc.get_objects():
        if issubclass(type(each), torch.Tensor) and each is not x:
            with torch._C.DisableTorchFunctionSubclass():
                is_alias = torch._C._has_storage(each) and each.untyped_storage() is storage
            assert not (is_alias and each.isnan().any())
    assert is_freed(x)
    loss(y).backward()
    assert type(x._base) is (torch.Tensor if is_view else type(None))
    torch.testing.assert_close(x, values)


def test_threads_with_models_of_their_own(device):
    def work(net):
        optimizer = torch.optim.SGD(net.parameters(), 1e-3)
        for _ in range(60):
            x = batch(requires_grad=False).to(device)  # A new thread has no default device.
            values = x.clone()
            loss(net(x)).backward()
            optimizer.step()
            optimizer.zero_grad()
            torch.testing.assert_close(x, values)

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(work, [stack(Subclass), stack(invtorch.nn.AdditiveCoupling)]))
    finally:
        sys.setswitchinterval(interval)


class Slow(nn.Linear):
    """Its replay says that it has begun, and then gives another thread time to begin one too."""

    def __init__(self, log):
        super().__init__(4, 4, dtype=torch.float64)
        self.log = log

    def forward(self, x):
        if invtorch.replaying():
            self.log.put("begins")
            time.sleep(0.02)
            self.log.put("ends")
        return super().forward(x)


@pytest.mark.parametrize("batches", [1, 3])
@pytest.mark.parametrize("order", ["backward read", "read backward", "read read"])
def test_a_thread_may_read_a_freed_input_while_another_replays_its_layers(order, batches):
    log = queue.SimpleQueue()  # which a replay does not wind back
    layers = nn.ModuleList(invtorch.nn.AdditiveCoupling(Slow(log), Slow(log)) for _ in range(2 * batches))

    def model(couple, inputs):
        """Each further batch passes a layer of its own, and then meets the others."""
        a, b = couple(layers[0], *inputs[0])
        for index, pair in enumerate(inputs[1:], 1):
            a, b = couple(layers[2 * index - 1], couple(layers[2 * index], *pair)[0], b)
        return loss(torch.cat(couple(layers[-1], a, b), 1))

    values = [[half.clone() for half in batch(requires_grad=False).chunk(2, 1)] for _ in range(batches)]
    by_hand = model(lambda layer, a, b: (a := a + layer.f(b), b + layer.g(a)), values)
    expected = torch.autograd.grad(by_hand, layers[0].f.weight)
    inputs = copy.deepcopy(values)
    result = model(lambda layer, a, b: layer(a, b), inputs)
    x = inputs[0][0]
    assert is_freed(x)
    jobs = {"read": lambda: x + 0, "backward": lambda: torch.autograd.grad(result, layers[0].f.weight)}
    with ThreadPoolExecutor(2) as pool:
        first = pool.submit(jobs[order.split()[0]])
        events = [log.get(timeout=60)]
        found = pool.submit(jobs[order.split()[1]]).result(), first.result()
    torch.testing.assert_close(found, [expected if job == "backward" else values[0][0] for job in order.split()[::-1]])
    events += [log.get() for _ in range(log.qsize())]
    assert events == ["begins", "ends"] * (len(events) // 2)


@pytest.mark.cpu_only
def test_threads_take_turns_at_the_random_state_while_the_collector_runs():
    """The collector runs at every allocation here, and lets the other thread in. A fault is a deadlock."""
    ((get, put),) = generators(frozenset())
    before, thresholds, kept, start = get(), gc.get_threshold(), [], threading.Barrier(2)

    def on_collection(phase, info):
        kept.extend(set() for _ in range(10))  # so that the next one is due at once
        if (caller := sys._getframe().f_back) and caller.f_code is get.__code__:
            time.sleep(1e-4)

    def work(_):
        states = []
        start.wait()
        for _ in range(100):
            time.sleep(1e-5)  # or one thread would finish during the other's first collection
            put(before)
            states.append(get())
        return states

    gc.callbacks.append(on_collection)
    gc.set_threshold(1, 10**6)
    try:
        with ThreadPoolExecutor(2) as pool:
            found = list(pool.map(work, range(2)))
    finally:
        gc.set_threshold(*thresholds)
        gc.callbacks.remove(on_collection)
    assert found == [[before] * 100] * 2
