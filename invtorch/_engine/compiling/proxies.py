"""Makes the arguments of compiled code look the same to Dynamo in forward and in a replay.

Dynamo picks a graph by more than shapes and strides. It also asks whether a tensor is a parameter, what it is a view
of, and where in its storage it starts. A replay has none of that, so it would compile another graph, or run in Python,
and save other tensors than forward did.
"""

from typing import Any

import torch
from torch import Tensor, nn

from .. import private
from ..basics.attributes import with_attributes
from ..basics.layout import fills_storage, is_plain
from ..basics.trees import LONG, map_leaves


class _Alias(torch.autograd.Function):
    """The same memory and the same gradient, in a tensor that is neither a view nor a parameter."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        return tensor.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient


class Proxies:
    """The tensors that one call gets in place of its views and parameters."""

    def __init__(self) -> None:
        # The original and the proxy, with its version and its node, by the id of the original
        self.made: dict[int, tuple[Tensor, Tensor, int, Any]] = {}
        self.listed: set[int] = set()  # ids of tensors that get no proxy, since a list or a dict has them too

    def for_arguments(self, args: Any, kwargs: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        """A replay gets a positional tensor in new memory, but context, such as a large mask, stays where it is."""
        if kwargs or len(args) > 1:
            self._note_listed((*args, *kwargs.values()))
        args = [self._proxy(each, may_move=True) for each in args]
        return args, {name: self._proxy(each, may_move=False) for name, each in kwargs.items()}

    def _note_listed(self, values: tuple[Any, ...]) -> None:
        """Notes the tensors in lists and dicts, which get no proxy anywhere.

        With a proxy in one place only, Dynamo would see two objects in forward, and one in a replay.
        """
        for value in values:
            if type(value) is tuple:
                self._note_listed(value)
            elif isinstance(value, (list, dict, tuple)):
                map_leaves(lambda tensor: self.listed.add(id(tensor)), value, limit=LONG)

    def _proxy(self, value: Any, may_move: bool) -> Any:
        if type(value) is tuple:  # Lists and dicts stay as they are, since the code may add to them.
            return tuple(self._proxy(each, may_move=False) for each in value)
        if id(value) in self.made:
            return self.made[id(value)][1]
        is_parameter = type(value) is nn.Parameter
        if id(value) in self.listed or not (is_plain(value) or (is_parameter and is_plain(value.detach()))):
            return value
        if may_move and not fills_storage(value):
            proxy = value.clone()
        elif is_parameter or private.base(value) is not None:
            proxy = _Alias.apply(value)
        else:
            return value
        self.made[id(value)] = value, proxy, private.version(proxy), proxy.grad_fn
        return with_attributes(proxy, value)

    def pass_on_changes(self) -> None:
        """Copies each proxy that the code has changed in place to its original, which is what the code meant."""
        for original, proxy, version, node in self.made.values():
            if private.version(proxy) != version:
                with torch.set_grad_enabled(proxy.grad_fn is not node):
                    original.copy_(proxy)
