"""Gradient hooks that a subnetwork registers in its `forward`, which a replay runs again."""

import gc
import weakref

import pytest
from blocks import all_forms, assert_same, batch, loss
from torch import nn


def halve(gradient):
    return gradient / 2


class Registering(nn.Linear):
    def __init__(self, register):
        super().__init__(4, 4)
        self.register, self.handle, self.handles = register, None, [None] * 100 * (register is once_in_a_long_list)

    def forward(self, x):
        self.register(self)
        return super().forward(x).tanh()


def once(module):
    module.handle = module.handle or module.weight.register_hook(halve)


def once_in_a_new_attribute(module):
    if not hasattr(module, "added"):
        module.added = [each.register_hook(halve) for each in module.parameters()]


def once_in_a_list(module):
    if not module.handles:
        module.handles.append(module.weight.register_hook(halve))


def once_in_a_long_list(module):
    if module.handles[-1] is None:
        module.handles.append(module.weight.register_hook(halve))


def anew(module):
    if module.handle is not None:
        module.handle.remove()
    module.handle = module.weight.register_hook(halve)


def three_steps(net):
    for _ in range(3):
        loss(net(batch())).backward()


@all_forms
@pytest.mark.parametrize("register", [once, once_in_a_new_attribute, once_in_a_list, once_in_a_long_list, anew])
def test_a_parameter_has_one_hook(form, register):
    assert_same(form, three_steps, subnet=lambda: Registering(register))


@all_forms
def test_a_hook_stays_if_its_handle_is_not_wound_back(form):
    class Counting(nn.Linear):
        def __init__(self):
            super().__init__(4, 4)
            self.calls = 0
            self.replace_hook = self.replacer([])

        def replacer(self, handles):
            def replace_hook():
                while handles:
                    handles.pop().remove()
                handles.insert(0, self.bias.register_hook(halve))

            return replace_hook

        def forward(self, x):
            self.calls += 1
            self.replace_hook()
            return super().forward(x).tanh()

    assert_same(form, three_steps, subnet=Counting)


@all_forms
def test_a_hook_that_removes_itself_leaves_no_activation_behind(form):
    """That is how deep equilibrium models get their implicit gradient."""
    activations = weakref.WeakValueDictionary()

    class Implicit(nn.Linear):
        def forward(self, x):
            def hook(gradient):
                self.handle.remove()
                return gradient * result.detach()

            result = super().forward(x).tanh()
            activations[id(result)] = result
            if result.requires_grad:
                self.handle = result.register_hook(hook)
            return result

    assert_same(form, three_steps, subnet=lambda: Implicit(4, 4))
    gc.collect()
    assert not activations
