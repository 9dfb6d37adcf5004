"""Draws small programs, runs each on invtorch and on plain autograd, and compares all that they compute.

A program is a few lines of Python, so a failure prints as its own reproduction: call `configure()`, then pass
the lines to `check`.

Usage: python tests/programs.py COUNT [SEED] [--imitated | --cuda]
"""

import collections
import copy
import faulthandler
import gc
import pickle
import re
import sys
import warnings
from pathlib import Path

import hypothesis
import torch
from hypothesis import strategies as st
from torch import nn

sys.path.insert(0, str(Path(__file__).parent.parent))

import invtorch
from invtorch._meter import _wait_for_autograd

ROWS = 5  # of every activation, and of no parameter or buffer
TOLERANCE = 1e-9

# The language. Each <symbol> stands for one of its rules; a rule that is repeated is drawn more often.

LAYERS = {
    "kind": ["", ", 'dropout'", ", 'dropout'", ", 'batch_norm'", ", 'spectral_norm'", ", 'hooked_spectral_norm'"],
    "frozen": [""] * 7 + [".requires_grad_(False)"],
    "net": ["Net(<width>, <width><kind>)<frozen>"],
    "wide_net": ["Net(<width>, 2 * <width><kind>)<frozen>"],
    "option": [""] * 9 + [", keep_input=True", ", invertible=False", ", checkpoint=False", ", check=False"],
    "chain_option": [
        *["", ", keep_input=False"] * 2,
        ", budget=<bytes>, keep_input=<flag>",
        ", tolerance=<tolerance>, keep_input=<flag>",
    ],
    "tolerance": ["1e-12", "0"],  # the second mends nearly every step
    "bytes": ["200", "1000", "3000", "10**6"],
    "flag": ["False", "True"],
    "coupling": [
        "Additive(<net><option>)",
        "Additive(<net>, <net><option>)",
        "Additive(*[<net>] * 2)",
        "Additive(<net>, exact=True<option>)",
        "Additive(<net>, <net>, exact=True<option>)",
        "Group(<net>, <net>, exact=<flag><option>)",  # of two groups, which makes it an additive coupling
        "Affine(<wide_net>, clamp=0.5<option>)",
        "Affine(<wide_net>, <wide_net>, clamp=0.5<option>)",
    ],
    # Without `reuse`, a subnetwork that is random or has state can be replayed only if it is alone in its block.
    "swap": ["Swap(<net>, reuse)", "Swap(Net(<width>, <width>), call)"],
    "layer": [
        *["<coupling>"] * 4,
        *["<single>"] * 2,
        *["Own(<swap><option>)"] * 2,
        "Own(<layer><option>)",
        "<layer>.reversed()",
        "Chain(<layer>, <layer><chain_option>)",
        "Chain(*[<layer>] * 2<chain_option>)",
    ],
    "block": ["<layer>"] * 4 + ["Bare(<swap>, <flag>)", "Bare(<layer>)", "Bare(Swap(<net>, call))"],
    "invertible": [
        *["<layer>"] * 3,
        "Own(Swap(<net>, call))",
        "Chain(<layer>, <layer>, <layer><chain_option>)",
    ],
    "model": ["<block>", "<block>", "Chain(<block>, <between>, <block><chain_option>)"],
}
ONE_TENSOR = LAYERS | {
    "width": ["2"],
    "single": ["Linear(4, 4<option>)<frozen>"],
    "between": ["<block>", "nn.Tanh()", "nn.Dropout(0.25)", "nn.Identity()", "nn.Linear(4, 4)"],
}
TWO_STREAMS = LAYERS | {"width": ["4"], "single": ["<coupling>"], "between": ["<block>"]}

# `a`, `b` and `c` are activations; `p` is a loss or a log-determinant; `m`, `n` and `k` are the models.
STEPS = {
    "x": ["a", "b", "c"],
    "model": ["m", "n", "k"],
    "flag": ["False", "True"],
    "data": ["data(<flag>)"] * 4 + ["data(True) * 1", "nn.Parameter(data(False))"],
    "view": ["<x>", "<x>[:]", "<x>.detach()", "<x>[:1].expand(ROWS, 4)", "torch.cat([<x>, <x>], 1)[:, 2:6]"],
    "operation": [
        "<x> + <x>",
        "<x>.clone()",
        "<x>.tanh()",
        "<x>.sin()",
        "<x> * <x>.cos()",
        "(<x> + 0.1).relu()",  # away from exact zeros, which are rebuilt only up to rounding
        "nn.functional.dropout(<x>, 0.25)",
        "<x>.t().contiguous().t()",
        "<x> + p.sin()[:, None]",
    ],
    "input": ["<x>"] * 8 + ["<view>", "<operation>"],
    "context": ["", "", ", c=<input>"],
    "one": ["m", "n", "m.reversed()"],
    "forward": [
        *["<x> = apply(<one>, <input><context>)"] * 4,
        *["<x>, <x> = apply(k, <input>, <input><context>)"] * 2,
        "<x>, <x> = apply(k.reversed(), <input>, <input><context>)",
        "<x>, <x> = (lambda a: apply(k, a, a[:1].expand(ROWS, 4)))(<input>)",  # streams that share memory
        "<x>, p = apply(<invertible>, <input><context>, logdet=True)",
        "(<x>, <x>), p = apply(k, <input>, <input><context>, logdet=True)",
        "<x> = apply(<one>, <x>) + <x>",
        "<x>, p = loop(scan, <invertible>, [<input>], <length>, <way_back><context>)",
        "(<x>, <x>), p = loop(scan, k, [<input>, <input>], <length>, <way_back><context>)",
        "<x> = apply(<one>, apply(<one>, <input><context>))",
    ],
    "invertible": ["m", "m.reversed()"],
    "length": ["1", "2", "4"],
    "way_back": ["1e-12", "1e-12", "0", "None", "'no inverse'"],  # a tolerance
    "loss": ["loss(<x>)", "loss(<x>, <x>)", "loss(<x>, p)", "loss(p)"],
    "source": ["<x>", "<x>", "*<model>.parameters()", "*[*<model>.parameters()][-1:]"],
    "sources": ["wanted(<source>)", "wanted(<source>, <source>)"],
    "retain": ["True", "True", "False"],
    "backward": [
        *["<loss>.backward(retain_graph=<retain>)"] * 2,
        "<loss>.backward(inputs=<sources>, retain_graph=<retain>)",
        "see(gradient(<loss>, <sources>, retain_graph=<retain>))",
        "p = gradient(<loss>, <sources>, create_graph=True).square().sum().log1p().expand(ROWS)",
    ],
    "read": [
        "see(<x>)",
        "see(<x>[1])",
        "see(<x>.tolist())",
        "see(<x>.data)",
        "see(<x>.detach().cpu().numpy())",
        "see(copy.deepcopy(<x>.detach()))",
        "see(pickle.loads(pickle.dumps(<x>.detach())))",
        "repr(<x>)",
    ],
    "other": [
        "<x> = <data>",
        "<x> = <view>",
        "p = <loss>.expand(ROWS)",
        "<model>.train(<flag>)",
        "m.eval(); k.eval(); <forward>; m.train(); k.train()",
        "<model>.requires_grad_(<flag>)",
        "apply(<one>, <input><context>)",
        "with torch.no_grad(): <forward>",
        "with torch.autograd.graph.saved_tensors_hooks(lambda x: x.detach().clone(), lambda x: x): <forward>",
        "<change>  # in place",
    ],
    "change": [
        "<x>.mul_(0.5)",
        "<x>[1].add_(1)",
        "<x>.detach().mul_(0.5)",
        "torch.optim.SGD(<model>.parameters(), lr=1e-3).step()",
    ],
    "step": [*["<forward>"] * 7, *["<backward>"] * 3, *["<other>"] * 3, *["<x> = <operation>"] * 2, "<read>"],
    "end": ["pass", "<backward>", "loss(a, b, c, p).backward()", "loss(a, b, c, p).backward()"],
}


SETUP = [
    ("m = <invertible>", ONE_TENSOR),
    ("n = <model>", ONE_TENSOR),
    ("k = <invertible>", TWO_STREAMS),
    ("a, b, c, p = <data>, <data>, <data>, torch.zeros(ROWS)", STEPS),
]


def write(random):
    def expand(text, rules):
        return re.sub(r"<(\w+)>", lambda symbol: expand(random.choice(rules[symbol[1]]), rules), text)

    return [expand(*line) for line in (*SETUP, *[("<step>", STEPS)] * random.randint(2, 14), ("<end>", STEPS))]


# One draw for a whole program: given many, Hypothesis spends most examples on near copies of earlier ones.
programs = st.randoms(use_true_random=True).map(write)

# What both interpreters share


class BatchNorm(nn.BatchNorm1d):
    """Evaluates on copies of the statistics, for plain autograd does not notice an update before backward."""

    def forward(self, x):
        if self.training:
            return super().forward(x)
        statistics = self.running_mean.clone(), self.running_var.clone()
        return nn.functional.batch_norm(x, *statistics, self.weight, self.bias, eps=self.eps)


class Net(nn.Module):
    def __init__(self, inputs, outputs, kind=None):
        super().__init__()
        self.first, self.last = nn.Linear(inputs, 4), nn.Linear(4, outputs)
        self.middle = nn.Dropout(0.25) if kind == "dropout" else nn.Identity()
        if kind == "batch_norm":
            self.middle = BatchNorm(4, eps=0.5)  # a large `eps` keeps equal rows well conditioned
        elif kind == "spectral_norm":
            nn.utils.parametrizations.spectral_norm(self.first)
        elif kind == "hooked_spectral_norm":
            nn.utils.spectral_norm(self.first)
            self.first(torch.zeros(inputs))  # a first power iteration, which evaluation mode relies on

    def forward(self, x, c=None):
        hidden = self.middle(self.first(x))
        return self.last(hidden.tanh() if c is None else hidden.tanh() * c.cos() + c / 4)


def call(function, *args, **kwargs):
    return function(*args, **kwargs)


def spread(value):
    return value if isinstance(value, tuple) else (value,)


def apply(layer, *inputs, c=None, **flags):
    """Calls `layer`, with the context if anything in it takes one."""
    takes_context = c is not None and any(isinstance(each, Net) for each in layer.modules())
    return layer(*inputs, **flags, **({"c": c} if takes_context else {}))


def loop(scan, layer, streams, length, way_back, c=None):
    """Applies `layer` again and again. It returns the streams, and a sum over what each turn recorded."""

    def function(state, x, c):
        state = [each / 2 + x for each in spread(apply(layer, *state, c=c))]
        return state, state[-1][:, 0]

    def inverse(state, x, c):
        return spread(apply(layer.reversed(), *((each - x) * 2 for each in state), c=c))

    # Without a tolerance, the inverse has to be right: it would draw a layer's random numbers in another order.
    is_steady = not any(isinstance(each, nn.Dropout) or [*each.buffers()] for each in layer.modules())
    has_inverse = way_back != "no inverse" and (way_back is not None or is_steady)
    xs, options = torch.linspace(0, 1, length), {"tolerance": way_back} if has_inverse else {}
    state, ys = scan(function, inverse if has_inverse else None, streams, xs, c=c, **options)
    return state[0] if len(state) == 1 else state, ys.sin().sum(0)


# The oracle: each layer written out in plain operations


class Plain(nn.Module):
    """A subclass writes `run`, which returns the outputs and the log-determinant."""

    def __init__(self, *parts, **options):
        super().__init__()
        self.parts, self.options = nn.ModuleList(parts), options

    def forward(self, *inputs, c=None, logdet=False):
        outputs, total = self.run(inputs, c, False, logdet)
        outputs = outputs[0] if len(outputs) == 1 else tuple(outputs)
        return (outputs, torch.zeros(ROWS) + total) if logdet else outputs

    def reversed(self):
        return PlainReversed(self)


class PlainReversed(Plain):
    def run(self, inputs, c, reverse, logdet):
        return self.parts[0].run(inputs, c, not reverse, logdet)


class PlainChain(Plain):
    def run(self, inputs, c, reverse, logdet):
        total = 0
        for part in reversed(self.parts) if reverse else self.parts:
            inputs, term = part.run(inputs, c, reverse, logdet) if isinstance(part, Plain) else ([part(*inputs)], 0)
            total = total + term
        return inputs, total


class PlainLinear(Plain):
    def __init__(self, inputs, outputs, **options):
        super().__init__()
        self.weight = nn.Parameter(nn.init.orthogonal_(torch.empty(outputs, inputs)))
        self.bias = nn.Parameter(torch.zeros(outputs))

    def run(self, inputs, c, reverse, logdet):
        total = self.weight.slogdet().logabsdet if logdet else 0
        if reverse:
            return [nn.functional.linear(inputs[0] - self.bias, self.weight.inverse())], -total
        return [nn.functional.linear(inputs[0], self.weight, self.bias)], total


def on_grid(x):
    """Rounded as `exact=True` does in float64. The gradient passes straight through."""
    return x + ((x * 2**40).round() / 2**40 - x).detach()


class PlainCoupling(Plain):
    """Affine if it has a `clamp`, and additive if not."""

    def run(self, inputs, c, reverse, logdet):
        streams, total = list(inputs if len(inputs) == 2 else inputs[0].chunk(2, 1)), 0
        for i in range(len(self.parts))[:: -1 if reverse else 1]:
            shift = self.parts[i](streams[1 - i], c)
            if clamp := self.options.get("clamp"):
                raw, shift = shift.chunk(2, 1)
                log_scale = clamp * (raw / clamp).tanh()
                streams[i] = (streams[i] - shift) / log_scale.exp() if reverse else streams[i] * log_scale.exp() + shift
                total = total + log_scale.sum(1)
            elif self.options.get("exact"):
                streams[i] = on_grid(streams[i] - on_grid(shift) if reverse else streams[i] + on_grid(shift))
            else:
                streams[i] = streams[i] - shift if reverse else streams[i] + shift
        return streams if len(inputs) == 2 else [torch.cat(streams, 1)], -total if reverse else total


class Swap(Plain):
    """A map that a user writes: `(x1, x2)` to `(x2, x1 * scale + f(x2))`. It calls `f` through `through`."""

    def __init__(self, f, through):
        super().__init__(f)
        self.through, self.log_scale = through, nn.Parameter(torch.rand(()) - 0.5)

    def run(self, inputs, c, reverse, logdet):
        first, second = inputs if len(inputs) == 2 else inputs[0].chunk(2, 1)
        if reverse:
            streams = (second - self.through(self.parts[0], first, c=c)) / self.log_scale.exp(), first
        else:
            streams = second, first * self.log_scale.exp() + self.through(self.parts[0], second, c=c)
        total = self.log_scale * first.size(1)
        return streams if len(inputs) == 2 else [torch.cat(streams, 1)], -total if reverse else total


def plain_scan(function, inverse, state, xs, tolerance=None, **context):
    ys = []
    for x in xs:
        state, y = function(state, x, **context)
        ys.append(y)
    return state, torch.stack(ys)


PLAIN = {
    "scan": plain_scan,
    "Additive": PlainCoupling,
    "Affine": PlainCoupling,
    "Group": PlainCoupling,
    "Linear": PlainLinear,
    "Chain": PlainChain,
    "Own": PlainChain,
    "Bare": lambda inner, keep_input=False: PlainChain(inner),
    "reuse": call,
}

# The same words, on invtorch


class Own(invtorch.InvertibleModule):
    """A user's layer, around a `Swap` or around other blocks."""

    def __init__(self, inner, **options):
        super().__init__(**options)
        self.inner = inner

    def function(self, *inputs, c=None):
        return apply(self.inner, *inputs, c=c)

    def inverse(self, *outputs, c=None):
        return apply(self.inner.reversed(), *outputs, c=c)

    def function_and_log_det(self, *inputs, c=None):
        return apply(self.inner, *inputs, c=c, logdet=True)

    def inverse_and_log_det(self, *outputs, c=None):
        return apply(self.inner.reversed(), *outputs, c=c, logdet=True)


class Bare(nn.Module):
    """An ordinary module that checkpoints a pair of closures."""

    def __init__(self, inner, keep_input=False):
        super().__init__()
        self.inner, self.keep_input = inner, keep_input

    def forward(self, *inputs, c=None):
        inner = self.inner
        return invtorch.invertible_checkpoint(
            lambda *inputs, c: apply(inner, *inputs, c=c),
            lambda *outputs, c: apply(inner.reversed(), *outputs, c=c),
            *inputs,
            keep_input=self.keep_input,
            c=c,
        )


INVERTIBLE = {
    "scan": invtorch.scan,
    "Additive": invtorch.nn.AdditiveCoupling,
    "Affine": invtorch.nn.AffineCoupling,
    "Group": invtorch.nn.GroupCoupling,
    "Linear": invtorch.InvertibleLinear,
    "Chain": invtorch.InvertibleSequential,
    "Own": Own,
    "Bare": Bare,
    "reuse": invtorch.reuse,
}

# Running and comparing


class Interpreter:
    """Runs lines in one of the two vocabularies, and notes in `seen` what they compute."""

    def __init__(self, vocabulary):
        torch.manual_seed(0)
        self.seen, self.line, self.has_freed = [], None, False
        self.anchor = torch.zeros(1, requires_grad=True)  # so that every loss has a gradient
        self.names = vocabulary | {each.__name__: each for each in (torch, copy, pickle, Net, Swap, call, apply, loop)}
        self.names |= {each.__name__: each for each in (self.see, self.loss, self.wanted, self.gradient)}
        self.names |= {"nn": nn, "ROWS": ROWS, "data": lambda flag: torch.randn(ROWS, 4, requires_grad=flag)}

    def see(self, value, what=None):
        self.seen.append((what or self.line, torch.as_tensor(value).detach().reshape(1, -1).clone()))

    def loss(self, *tensors):
        terms = [(x * torch.linspace(0.2, 1, x.numel()).view(x.shape)).sin().sum() for x in tensors]
        return sum(terms) + self.anchor.sum()

    def wanted(self, *tensors):
        return [self.anchor, *(x for x in tensors if x.requires_grad)]

    def gradient(self, loss, inputs, **options):
        gradients = torch.autograd.grad(loss, inputs, allow_unused=True, **options)
        pairs = zip(inputs, gradients, strict=True)
        return torch.cat([torch.zeros(x.numel()) if grad is None else grad.flatten() for x, grad in pairs])

    def run(self, program):
        for self.done, self.line in enumerate(program):
            exec(self.line, self.names)
            pool = [name for name in "abc" if name in self.names]
            self.has_freed |= any(self.names[name].untyped_storage().nbytes() == 0 for name in pool)
        self.see_state()

    def see_state(self):
        tensors = {name: self.names[name] for name in "abcp"}
        for model in "mnk":
            state = [*self.names[model].parameters(), *self.names[model].buffers()]
            tensors |= {f"tensor {index} of {model}": x for index, x in enumerate(state)}
        for name, x in tensors.items():
            grad = x.grad if x.is_leaf or x.retains_grad else None
            self.see(x, name)
            self.see(torch.zeros(x.shape) if grad is None else grad, f"the gradient of {name}")
        self.see(torch.rand(1), "the next random number")

    def survivors(self):
        """Drops the activations, and counts those that live on."""
        for name in "abcp":
            del self.names[name]
        if not self.anchor.is_cpu:
            _wait_for_autograd(self.anchor.device)
        forget_retained_gradients()
        return len(young_activations())


def young_activations():
    """Those made since the last collection."""
    return [each for each in gc.get_objects(0) if issubclass(type(each), torch.Tensor) and each.shape[:1] == (ROWS,)]


def forget_retained_gradients():
    """After `create_graph`, such a gradient's graph may hold its tensor, and PyTorch never frees either."""
    activations = young_activations()
    for each in activations:
        each._fix_weakref()  # In PyTorch 2.8, one that only a graph held does not own its data until then.
    for each in activations:
        if each.retains_grad:
            each.grad = None


def interpret(vocabulary, program):
    """Returns the interpreter after the run, with the garbage collector off throughout."""
    gc.collect(0)
    gc.disable()
    interpreter = Interpreter(vocabulary)
    try:
        interpreter.run(program)
        interpreter.leaks = interpreter.survivors()
    except RuntimeError as error:
        error.done, error.line = interpreter.done, interpreter.line
        raise
    finally:
        gc.enable()
    return interpreter


def is_fair_refusal(error, code):
    """The graph of a gradient saves rebuilt views of an output itself, so there autograd may see a change first."""
    if isinstance(error, invtorch.InversionError):
        return "# in place" in code
    return "# in place" in code.partition("create_graph")[2] and "modified by an inplace operation" in str(error)


def distance(actual, expected):
    return (actual - expected).abs().max() / (1 + expected.abs().max())


def with_other_rounding(program):
    """Plain autograd, on data that differs in its last bit. In a program that blows up, that moves the results too."""
    nudge = "for x in a, b, c: x.data.mul_(1 + torch.finfo().eps)"
    return interpret(PLAIN, [*program[: len(SETUP)], nudge, *program[len(SETUP) :]])


def check(program):
    """Raises unless invtorch does what plain autograd does. Returns words that describe the run."""
    try:
        plain = interpret(PLAIN, program)
    except RuntimeError as error:
        return ["cut short", *check(program[: error.done])]
    try:
        ours = interpret(INVERTIBLE, program)
    except RuntimeError as error:
        if is_fair_refusal(error, "\n".join(program[: error.done + 1])):
            return ["refused"]
        raise
    nudged = None
    for index, ((what, expected), (_, actual)) in enumerate(zip(plain.seen, ours.seen, strict=True)):
        if not (error := distance(actual, expected)) <= TOLERANCE:
            nudged = nudged or with_other_rounding(program)
            assert distance(nudged.seen[index][1], expected) > error / 100, f"{what} is off by {error:.1e}"
    if "hooked_spectral_norm" not in str(program):  # it stores a piece of the graph, which holds the block's frame
        assert ours.leaks <= plain.leaks, "activations outlive the program"
    if nudged:
        return ["ill-conditioned"]
    return ["compared", "freed an input"] if ours.has_freed else ["compared"]


def shrink(program, kind):
    """Drops each step that the program does not need in order to raise a `kind`."""
    for index in reversed(range(len(SETUP), len(program))):
        shorter = program[:index] + program[index + 1 :]
        try:
            check(shorter)
        except Exception as error:
            program = shorter if type(error) is kind else program
    return program


def configure():
    faulthandler.enable()
    warnings.simplefilter("error")
    warnings.filterwarnings("ignore", ".*the inverse is of no use")  # as none is, at a tolerance of 0
    torch.set_num_threads(1)
    torch.set_default_dtype(torch.float64)


def main(count, seed=0):
    tally = collections.Counter()

    @hypothesis.seed(seed)
    @hypothesis.settings(
        max_examples=count,
        phases=[hypothesis.Phase.generate],
        report_multiple_bugs=False,
        database=None,
        deadline=None,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(programs)
    def agree(program):
        try:
            tally.update(["programs", *check(program)])
        except Exception as error:
            hypothesis.note("\n    ".join(["The steps that matter:", *shrink(program, type(error))]))
            raise

    agree()
    print("\n".join(f"{word}: {number}" for word, number in tally.items()))


if __name__ == "__main__":
    configure()
    if "--imitated" in sys.argv:
        import pytest
        from imitation import imitate_accelerator

        sys.argv.remove("--imitated")
        imitate_accelerator(pytest.MonkeyPatch())
    if "--cuda" in sys.argv:
        sys.argv.remove("--cuda")
        torch.set_default_device("cuda")
        warnings.filterwarnings("ignore", "Attempting to run cuBLAS")
    main(*map(int, sys.argv[1:]))
