"""Whole models as `torch.save` stores them, with the names of their classes and all their attributes.

`save` writes the fixtures of a release that adds a name or changes a format. Never replace one: it stands for the
files that users have saved. Version 1 was written by commit 8e775e0, and the others by the commit in their name.
"""

import copy
from pathlib import Path

import torch
from fixtures.compat.compat_models import MODELS, SHAPE
from layers import CASES, dense
from torch import nn

import invtorch
from invtorch import InvertibleSequential, InvertibleWrapper, compat, demo
from invtorch.nn import ActNorm, AdditiveCoupling, Glow

FOLDER = Path(__file__).parent / "fixtures" / "models"


class Scale(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.tensor(2.0))

    def forward(self, x):
        return x * self.weight

    def inverse(self, y):
        return y / self.weight


def with_options():
    options = {"exact": True}, {"keep_input": True}, {"invertible": False}, {"checkpoint": False}, {"check": False}
    couplings = [AdditiveCoupling(dense(2, 2), dense(2, 2), **each) for each in options]
    return InvertibleSequential(*couplings, nn.Tanh(), InvertibleWrapper(Scale()), keep_input=False, budget=100)


def models():
    """Names, models, inputs and context."""
    for name, case in CASES.items():
        yield name, case.trained(), *case.draw()
    for name, build in MODELS.items():
        yield name, build(getattr(compat, name.partition("-")[0])).double(), (torch.randn(SHAPE).double(),), {}
    yield "options", with_options().double(), (torch.randn(3, 4).double(),), {}
    yield "actnorm_unset", ActNorm(4).double(), (torch.randn(8, 4).double(),), {}
    yield "glow_reversed", Glow(1, 2, 1, 2).double().reversed(), (torch.randn(4, 1, 4, 4).double(),), {}
    yield "demo_subnetwork", AdditiveCoupling(demo.Attention(), dim=-1), (torch.randn(1, 2, 128),), {}


def train(model, inputs, context):
    """The outputs of one step, and the gradients of the parameters."""
    outputs = model(*(x.clone().requires_grad_() for x in inputs), **context)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    sum(y.sin().sum() for y in outputs).backward()
    return [y.detach() for y in outputs], [each.grad for each in model.parameters()]


def public_names():
    packages = {"": invtorch, "nn.": invtorch.nn, "convert.": invtorch.convert}
    return {prefix + name: getattr(each, name) for prefix, each in packages.items() for name in each.__all__}


def save(release, only):
    """`only` names the models that are new, or are stored in a new way."""
    torch.manual_seed(1)
    stored = {
        name: (model, inputs, context, train(copy.deepcopy(model), inputs, context))
        for name, model, inputs, context in models()
        if name in only
    }
    holder = nn.Module()
    holder.held = public_names()
    for suffix, contents in (("", stored), ("-names", holder)):
        with (FOLDER / f"{release}{suffix}.pt").open("xb") as file:
            torch.save(contents, file)
