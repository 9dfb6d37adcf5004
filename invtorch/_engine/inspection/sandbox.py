"""Trial runs that leave a model as it was."""

import contextlib
import copy
import gc
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook

from ..basics.attributes import constants_of, with_attributes
from ..basics.layout import is_plain
from ..basics.settings import Undo, generators, roll_back
from ..basics.trees import LONG, map_leaves, tensors_in
from ..forward.freed import Freed
from ..snapshots.mentions import is_library
from ..snapshots.places import Contents
from ..snapshots.search import DEPTH, Search


def _has_slots(value: Any) -> bool:
    return bool(getattr(type(value), "__slots__", ())) and not is_library(type(value).__module__)


def _weights_in(value: Any, depth: int) -> list[Tensor]:
    """The leaves that need a gradient, in `__slots__` and in short containers."""
    if issubclass(type(value), Tensor):
        return [value] if value.requires_grad and value.is_leaf else []
    if depth and (len(value) <= LONG if type(value) in (list, tuple, dict) else _has_slots(value)):
        return [weight for part in gc.get_referents(value) for weight in _weights_in(part, depth - 1)]
    return []


class _Replacing(Search):
    """Finds all that `roots` hold, and notes a replacement for each tensor that has a name to bind one to."""

    follows_names = False
    depth = DEPTH

    def __init__(self, roots: tuple[Any, ...], replace: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.replace = replace
        self.replacements: dict[int, Tensor] = {}  # by id, so that tied weights stay tied
        self.found: list[tuple[Any, Tensor, bool]] = []  # name, tensor and whether it is replaced
        self.modules: list[tuple[Any, nn.Module]] = []  # with their names, apart from submodules
        for root in roots:
            self.visit(root, "a tensor", self.depth, can_rebind=False)
        for container in self.dicts:
            contents = {
                key: self.tensor(each, key, True) if issubclass(type(each), Tensor) else each
                for key, each in container.items()
            }
            self.places.append((Contents(container), contents))
        self.places += [(Contents(items), items.copy()) for items in self.lists]

    def visit(self, value: Any, name: Any = None, depth: int = DEPTH, can_rebind: bool = True) -> Any:
        if issubclass(type(value), nn.Module) and id(value) not in self.seen:
            self.modules.append((name, value))
        self._note_weights_if_long(value, name)
        if _has_slots(value):  # The search leaves those alone, but a trial must not leave gradients there.
            for weight in _weights_in(value, DEPTH):
                self.tensor(weight, name, can_rebind=False)
        return super().visit(value, name, depth, can_rebind)

    def _follow(self, parts: list[Any], mentions: Any, depth: int, owner: Any = None) -> None:
        for _, name, value in parts:
            self._note_weights_if_long(value, name)
        super()._follow(parts, mentions, depth, owner)

    def _note_weights_if_long(self, value: Any, name: Any) -> None:
        """The search skips a long container, which may be a data set. But it may also hold all of a model's weights."""
        if issubclass(type(value), (list, tuple, dict)) and len(value) > LONG:
            for item in value.values() if isinstance(value, dict) else value:
                for each in item if type(item) is tuple else (item,):  # as `named_parameters` gives them
                    if issubclass(type(each), Tensor) and each.requires_grad:
                        self.tensor(each, name, can_rebind=False)

    def tensor(self, tensor: Tensor, name: Any, can_rebind: bool) -> Tensor:
        if type(tensor) is Freed:
            return tensor
        self.found.append((name, tensor, can_rebind))
        if can_rebind and id(tensor) not in self.replacements:
            self.replacements[id(tensor)] = replacement = self.replace(tensor)
            for key, each in constants_of(tensor, also=Tensor).items():  # such as a weight's mask
                vars(replacement)[key] = self.tensor(each, key, True) if isinstance(each, Tensor) else each
        return self.replacements[id(tensor)] if can_rebind else tensor


class _ReplacingData(_Replacing):
    """The same search for data. It goes deeper, as a batch of graphs needs, but into no module or function."""

    depth = 3 * DEPTH

    def module(self, root: nn.Module) -> None:
        pass

    def function(self, function: Any) -> None:
        pass


def held_modules(*roots: Any) -> list[tuple[Any, nn.Module]]:
    """The outermost modules that `roots` lead to, each after the name of what holds it."""
    return _Replacing(roots, lambda tensor: tensor).modules


def held_tensors(*roots: Any) -> list[tuple[Any, Tensor, bool]]:
    """The name of each tensor that `roots` hold, the tensor, and whether a sandbox would replace it."""
    return _Replacing(roots, lambda tensor: tensor).found


def holds_compiled_code(module: nn.Module) -> bool:
    return _Replacing((module,), lambda tensor: tensor).has_compiled_code


def copy_tensors(copy_of: Callable[[Tensor], Tensor], tree: Any) -> Any:
    """Copies the arguments of a trial run. Each tensor's copy gets its constant attributes."""
    return map_leaves(lambda tensor: with_attributes(copy_of(tensor), tensor), tree)


def _duplicate(tensor: Tensor) -> Tensor:
    if nn.parameter.is_lazy(tensor):
        raise ValueError("A trial run cannot leave a lazy module as it was. Call the model once, to initialise it.")
    with contextlib.suppress(RuntimeError):  # Some subclasses have no deep copy, and what `torch.func` leaves has none.
        is_slice = is_plain(tensor) and tensor.nbytes < tensor.untyped_storage().nbytes()  # perhaps of a whole data set
        if tensor.layout is torch.strided and not is_slice:  # Nor have some sparse layouts.
            return copy.deepcopy(tensor if tensor.is_leaf else tensor.detach().requires_grad_())  # the graph ends there
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)


@contextlib.contextmanager
def sandbox(*roots: Any, replace: Callable[[Tensor], Tensor] = _duplicate) -> Iterator[None]:
    """Runs a block on copies of the modules' state and tensors, and then rewinds the random generators."""
    with _replaced(_Replacing(roots, replace), roots):
        yield


@contextlib.contextmanager
def sandbox_of_data(data: Any, replace: Callable[[Tensor], Tensor]) -> Iterator[list[Tensor]]:
    """A `sandbox` for containers and plain objects. It yields the tensors that they hold during the block."""
    search = _ReplacingData((data,), replace)
    with _replaced(search, (data,)):
        found = [search.replacements[id(each)] if is_replaced else each for _, each, is_replaced in search.found]
        yield list({id(tensor): tensor for tensor in (*tensors_in(data), *found)}.values())


@contextlib.contextmanager
def sandbox_of_called(known: Iterable[nn.Module]) -> Iterator[list[nn.Module]]:
    """A `sandbox` for each module that the block calls, apart from those in `known` ones. It yields a list of them."""
    seen = {id(module) for root in known for module in root.modules()}
    called: list[nn.Module] = []

    def add(module: nn.Module, args: Any) -> None:
        if not torch.compiler.is_compiling() and id(module) not in seen:
            seen.update(map(id, module.modules()))
            called.append(module)
            sandboxes.enter_context(sandbox(module))

    with contextlib.ExitStack() as sandboxes, register_module_forward_pre_hook(add):
        yield called


@contextlib.contextmanager
def _replaced(search: _Replacing, roots: tuple[Any, ...]) -> Iterator[None]:
    tensors = [tensor for _, tensor, _ in search.found] + tensors_in(roots)
    undo: Undo = []
    try:
        for get, put in generators(frozenset(tensor.device for tensor in tensors if not tensor.is_cpu)):
            undo.append((put, get()))
        for place, value in search.places:
            undo.append((place.write, place.read()))
            place.write(value)
        for _, tensor, is_replaced in search.found:
            if tensor.is_leaf and not is_replaced:  # such as one in a tuple
                undo.append((lambda grad, tensor=tensor: setattr(tensor, "grad", grad), tensor.grad))  # type: ignore[misc]
                tensor.grad = None
        yield
    finally:
        roll_back(undo)
