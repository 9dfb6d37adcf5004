"""Stand-ins for the functions that compilers, decorators and patches make."""

import functools
import types


def decorated(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)

    return wrapper


class Opaque:
    """Works as `function` does, and shows nothing of its code, like one that mypyc has compiled."""

    __slots__ = ("call",)

    def __init__(self, function):
        self.call = function

    def __call__(self, *args, **kwargs):
        return self.call(*args, **kwargs)

    def __get__(self, owner, kind=None):
        return self if owner is None else types.MethodType(self, owner)


class Disguised(Opaque):
    """Passes for what it wraps, as the decorators of `wrapt` do."""

    __slots__ = ()
    __class__ = property(lambda self: type(self.call))
    __wrapped__ = property(lambda self: self.call)

    def __getattr__(self, name):
        return getattr(self.call, name)

    def __get__(self, owner, kind=None):
        return Disguised(self.call.__get__(owner, kind))


class Compiled(Opaque):
    """Shows a name and the arguments of `function`, as one that Cython has compiled does."""

    __code__ = property(lambda self: self.call.__code__)

    def __init__(self, function, name):
        self.call, self.__name__, self.__qualname__ = function, function.__name__, name
        self.__defaults__, self.__kwdefaults__ = function.__defaults__, function.__kwdefaults__


# Ways to give one of PyTorch's modules another `forward`. Each takes the fixture `patch_forward` last.


def as_a_method(module, forward, patch_forward):
    module.forward = types.MethodType(forward, module)


def as_a_partial(module, forward, patch_forward):
    module.forward = functools.partial(forward, module)


def as_a_wrapper(module, forward, patch_forward):
    """A copy of `forward` that passes for the original."""
    wrapper = types.FunctionType(forward.__code__, forward.__globals__)
    module.forward = types.MethodType(functools.wraps(type(module).forward)(wrapper), module)


def on_the_class(module, forward, patch_forward):
    patch_forward(type(module), forward)


PATCHES = as_a_method, as_a_partial, as_a_wrapper, on_the_class
