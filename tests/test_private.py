"""Each private PyTorch name that the engine uses still does what the engine expects."""

import contextlib
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from helpers import ROOT, is_freed, run_python
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import invtorch
from invtorch._engine import private
from invtorch._engine.basics import trees


def test_no_other_folder_uses_one():
    pattern = re.compile(r"\btorch[\w.]*\._[a-zA-Z]|\w\._(version|base|cdata|use_count|modules|parameters|buffers)\b")
    folders = {path.parent for path in (ROOT / "invtorch").rglob("*.py") if pattern.search(path.read_text("utf-8"))}
    assert folders == {ROOT / "invtorch/_engine/private"}


def test_containers():
    x = torch.ones(1)
    tree = [x, {"a": (x, 1)}, torch.return_types.max((x, x))]
    assert trees.map_leaves(torch.Tensor.item, tree) == [1, {"a": (1, 1)}, (1, 1)]
    assert len(trees.tensors_in(tree)) == 4


def test_where_a_transform_keeps_its_inverse():
    transform = torch.distributions.ExpTransform()
    assert transform._inv is None
    inverse = transform.inv
    assert transform._inv is not None and inverse._inv is transform
    assert not any(each is transform for each in private.forget_inverse(inverse)) and inverse.inv is transform
    assert not any(each is inverse for each in private.forget_inverse(transform)) and transform.inv is not inverse


def test_module_registries():
    norm = nn.BatchNorm1d(1)
    parameters, buffers, *_ = private.registries_in(vars(norm))
    assert (list(parameters), list(buffers)[:1]) == (["weight", "bias"], ["running_mean"])
    assert list(private.children(nn.Sequential(norm, norm)).values()) == [norm, norm]
    assert vars(nn.ReLU()).keys() - private.MODULE_INTERNALS == {"inplace"}
    assert len(private.hook_options_in(vars(norm))) == 3
    assert private.is_built(norm) and not private.is_built(nn.Module.__new__(nn.Module))


@pytest.mark.parametrize(
    "register",
    [
        nn.Module.register_forward_hook,
        nn.Module.register_forward_pre_hook,
        nn.Module.register_full_backward_hook,
        nn.Module.register_full_backward_pre_hook,
        lambda _, hook: nn.modules.module.register_module_forward_hook(hook),
        lambda _, hook: nn.modules.module.register_module_forward_pre_hook(hook),
    ],
)
def test_a_hook_sees_the_call(register):
    module = nn.Identity()
    with register(module, print):
        assert not private.is_bare_call(module)
    assert private.is_bare_call(module)


@pytest.mark.parametrize(
    "register",
    [
        nn.Module.register_forward_hook,
        nn.Module.register_state_dict_post_hook,
        lambda module, hook: module.weight.register_hook(hook),
        lambda module, hook: module.weight.register_post_accumulate_grad_hook(hook),
    ],
)
def test_hooks_of_any_kind_are_found(register):
    module = nn.Linear(1, 1)
    assert not private.has_any_hook([vars(module)], module.parameters())
    register(module, lambda *args: None)
    assert private.has_any_hook([vars(module)], module.parameters())


def test_watching_module_calls_is_no_hook_of_the_users():
    module, seen = nn.Identity(), []
    private.watch_module_calls(lambda module, args: seen.append(module), True)
    try:
        assert module(1) == 1 and private.is_bare_call(module)
    finally:
        private.watch_module_calls(print, False)
    assert module(1) == 1 and seen == [module]


def test_a_thread_may_cease_to_watch_while_another_goes_through_the_hooks():
    """As a module call does, where the garbage collector can let in other threads."""
    hooks = nn.modules.module._global_forward_pre_hooks
    with ThreadPoolExecutor(1) as other:
        other.submit(private.watch_module_calls, min, True).result()
        private.watch_module_calls(max, True)
        try:
            pending = iter(hooks.items())
            seen = [next(pending)]
        finally:
            other.submit(private.watch_module_calls, min, False).result()
            private.watch_module_calls(max, False)
    assert [hook for _, hook in (*seen, *pending)] == [min, max]
    assert not hooks and ("items" in vars(hooks)) is private.modules._IS_FREE_THREADED


def test_the_modes():
    get, put = private.SWITCHES[-1]
    with torch.device("meta"):
        modes = get()
    assert get() == ()
    put(modes)
    try:
        assert torch.ones(1).is_meta
    finally:
        put(())
    assert torch.ones(1).is_cpu


def test_the_innermost_saver():
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, print):
        assert private.saver() is saved
    assert private.saver() is None


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_the_savers_above_one():
    lists = [[], [], []]
    with contextlib.ExitStack() as stack:
        for saved in lists:
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(saved.append, print))
        assert list(map(id, private.savers_above(lists[0]))) == [id(lists[2]), id(lists[1])]
        assert len(private.savers_above(None)) == 3 and private.saver() is lists[2]
    assert private.saver() is None


def test_is_inside_function():
    class Asking(torch.autograd.Function):
        forward = staticmethod(lambda ctx: private.is_inside_function())

    assert Asking.apply()
    for mode in torch.enable_grad, torch.no_grad, torch.inference_mode:
        with mode():
            assert not private.is_inside_function()


def test_the_compiler():
    module = nn.Identity()
    assert private.uncompiled(torch.compile(module, backend="eager")) is private.uncompiled(module) is module
    assert private.set_compiler(None) is None
    assert private.is_compiled_class(type(torch.compile(module))) and not private.is_compiled_class(nn.Identity)
    assert private.is_compiled_function(torch.compile(lambda: 0)) and not private.is_compiled_function(lambda: 0)


@pytest.mark.parametrize("retain", [False, True])
def test_the_state_of_backward(retain):
    x, seen = torch.ones((), requires_grad=True), []

    def hook(_):
        private.after_backward(lambda: seen.append(x.grad))
        seen.append((private.backward_id() >= 0, private.graph_is_retained()))

    x.register_hook(hook)
    x.backward(retain_graph=retain)
    assert seen == [(True, retain), 1] and private.backward_id() == -1


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_never_compiled():
    seen = []

    def callee(x):
        seen.append(torch.compiler.is_compiling())
        return x + 1

    def hook(x):
        return callee(x)

    for mark in (lambda fn: fn, private.never_compiled):
        torch.compiler.reset()
        call_without_inlining = torch.compiler.disable(lambda fn: fn(torch.ones(1)), recursive=False)
        torch.compile(lambda fn, call=call_without_inlining: call(fn), backend="eager")(mark(hook))
    assert seen == [True, False]


def test_is_exporting():
    class Probe(nn.Module):
        def forward(self, x):
            return x + private.is_exporting()

    x = torch.zeros(())
    assert Probe()(x) == 0 and torch.export.export(Probe(), (x,), strict=False).module()(x) == 1


def test_transforms():
    def inside(x):
        assert private.hooks_are_refused()
        with private.outside_transforms(), torch.autograd.graph.saved_tensors_hooks(id, id):
            torch.rand(1)
        assert private.hooks_are_refused()
        return x

    torch.vmap(torch.func.grad(inside))(torch.ones(2))
    assert not private.hooks_are_refused()


def test_batched_gradients():
    def hook(gradient):
        seen.append(private.is_batched())
        with private.outside_transforms():
            torch.rand(1)

    x, seen = torch.ones(2, requires_grad=True), []
    x.register_hook(hook)
    torch.autograd.grad(x, x, torch.ones(2))
    torch.autograd.grad(x, x, torch.eye(2), is_grads_batched=True)
    torch.vmap(lambda row: torch.autograd.grad(x, x, row))(torch.eye(2))
    assert seen == [False, True, True]


@pytest.mark.parametrize("chosen", range(4))
def test_attention_switches(chosen):
    kinds = torch.nn.attention.SDPBackend
    kernels = [kinds.FLASH_ATTENTION, kinds.EFFICIENT_ATTENTION, kinds.CUDNN_ATTENTION, kinds.MATH]
    with torch.nn.attention.sdpa_kernel(kernels[chosen]):
        assert [get() for get, _ in private.SWITCHES[:4]] == [index == chosen for index in range(4)]
        get, put = private.SWITCHES[chosen]
        put(False)
        assert not get()


def test_set_grad_enabled():
    with torch.no_grad():
        private.set_grad_enabled(True)
        assert torch.is_grad_enabled()


def test_a_saved_result_is_told_from_a_saved_input():
    x, seen = torch.ones(1, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda each: seen.append(private.is_newest_result(each)), print):
        x.sin().sigmoid().cos().relu_()
    assert seen == [False, True, False, True]


def test_saving_hooks():
    x = torch.ones((), requires_grad=True)
    private.push_saving_hooks(lambda tensor: 0.0, torch.tensor)
    inside = x.sin()
    private.pop_saving_hooks()
    assert [torch.autograd.grad(y, x)[0] for y in (inside, x.sin())] == [1, x.cos()]


def test_without_autograd():
    x = torch.ones(4, requires_grad=True)
    with private.without_autograd():
        view = x.as_strided((2,), (2,))
    assert not view.requires_grad and view._base is None and view.data_ptr() == x.data_ptr()


def test_without_autocast():
    with torch.autocast("cpu", torch.bfloat16):
        assert private.is_any_autocast_enabled()
        with private.without_autocast():
            assert (torch.eye(2) @ torch.eye(2)).dtype == torch.float32


@pytest.mark.parametrize("lengths", [None, [1, 2]])
def test_the_name_of_a_ragged_size(lengths):
    values = torch.randn(5, 2)
    one, other = (
        torch.nested.nested_tensor_from_jagged(values, torch.tensor([0, 2, 5]), lengths and torch.tensor(lengths))
        for _ in range(2)
    )
    renamed = private.with_ragged_size(other, one.shape)
    assert renamed.sin().shape == one.shape != other.sin().shape and torch.equal(renamed.values(), values)
    assert private.with_ragged_size(other, values.shape) is private.with_ragged_size(other, ()) is other


def test_versions_and_parameters():
    weight = nn.Parameter(torch.ones(2))
    assert private.version(torch.ones(1).add_(1)) == 1
    assert private.saved_version(torch.ones(1).add_(1)) == 1
    with torch.inference_mode():
        assert private.version(torch.ones(1).add_(1)) == 0
        uncounted = torch.ones(1)
    assert private.versions([uncounted, torch.ones(1).add_(1)]) == [0, 1]
    assert private.is_cut_off(torch.no_grad()(lambda: weight[1:])()) and not private.is_cut_off(weight[1:])
    assert private.is_parameter(weight) and private.is_parameter(weight[1:]) and not private.is_parameter(weight * 1)


@pytest.mark.parametrize("hold", [torch.Tensor.detach, torch.Tensor.t, torch.sin, lambda x: x.data])
@pytest.mark.parametrize("make", [lambda x: x, torch.clone, lambda x: x.clone().view(2, 2)])
def test_ownership(make, hold):
    x = make(torch.ones(2, 2, requires_grad=True))
    aliases = [x.detach()]
    assert private.is_sole_owner(x)
    aliases.append(hold(x))
    assert not private.is_sole_owner(x)


def test_the_trap():
    child = run_python(
        "-c",
        """
        import torch, invtorch
        x = torch.ones(3, requires_grad=True)
        invtorch.invertible_checkpoint(torch.neg, torch.neg, x)
        with invtorch._engine.private.without_subclasses():
            print(x.untyped_storage().nbytes(), (x + 1).tolist())
        """,
    )
    assert child.stdout == "0 [2.0, 2.0, 2.0]\n", child.stderr


def test_without_one_of_them_the_input_is_kept(monkeypatch):
    assert private.CAN_FREE
    monkeypatch.setattr(private, "CAN_FREE", False)
    x = torch.randn(3, requires_grad=True)
    y = invtorch.invertible_checkpoint(torch.sinh, torch.asinh, x)
    assert not is_freed(x)
    y.sum().backward()
    torch.testing.assert_close(x.grad, x.cosh())


def test_operations_can_be_hidden_from_a_dispatch_mode():
    matrix = torch.ones(2, 2)
    with FlopCounterMode(display=False) as counter:
        with private.without_dispatch_modes():
            matrix @ matrix
        assert not counter.get_total_flops()
        matrix @ matrix
    assert counter.get_total_flops()
