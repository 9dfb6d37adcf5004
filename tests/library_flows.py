"""Tiny flows of the four libraries, and the calls with which their users train them.

Each entry of `FLOWS` returns a model and its calls. A call takes the model and returns a loss.
"""

import copy
import functools
import warnings

import numpy
import torch
from torch import nn

with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    import FrEIA.framework as Ff
    import FrEIA.modules as Fm
    import nflows.distributions
    import nflows.flows
    import nflows.transforms as nt
    import normflows as nf
    import zuko
    from nflows.nn.nets import ConvResidualNet, ResidualNet

FLOWS = {}


def register(build):
    FLOWS[build.__name__] = build
    return build


def subnet(inputs, outputs, dropout=0.0):
    return nn.Sequential(nn.Linear(inputs, 8), nn.Tanh(), nn.Dropout(dropout), nn.Linear(8, outputs))


def conv_subnet(inputs, outputs):
    return nn.Sequential(nn.Conv2d(inputs, 4, 3, padding=1), nn.BatchNorm2d(4), nn.Tanh(), nn.Conv2d(4, outputs, 1))


def score(z, log_det):
    parts = [z] if isinstance(z, torch.Tensor) else z
    return sum(each.sin().flatten(1).sum(1).mean() for each in parts) - log_det.mean()


def condition(model, *shape):
    """A condition that needs a gradient, which is compared with those of the weights."""
    model.condition = nn.Parameter(torch.randn(shape))
    return model


# FrEIA


def freia_calls(shape, latent_shape=None, conditions=lambda model: None):
    x, z = torch.randn(6, *shape), torch.randn(6, *(latent_shape or shape))
    return {
        "forward": lambda model: score(*model(x, c=conditions(model))),
        "rev": lambda model: score(*model(z, c=conditions(model), rev=True)),
    }


@register
def freia_couplings():
    model, options = Ff.SequenceINN(4), {"cond": 0, "cond_shape": (3,)}
    options["subnet_constructor"] = functools.partial(subnet, dropout=0.2)
    for kind in ["AllInOneBlock", "NICECouplingBlock", "RNVPCouplingBlock", "GLOWCouplingBlock", "GINCouplingBlock"]:
        model.append(getattr(Fm, kind), **options)
    model.append(Fm.ConditionalAffineTransform, **options)
    model.append(Fm.AllInOneBlock, **options, learned_householder_permutation=2, reverse_permutation=True)
    model.append(Fm.AffineCouplingOneSided, **options)
    return condition(model, 6, 3), freia_calls((4,), conditions=lambda model: [model.condition.tanh()])


@register
def freia_images():
    model = Ff.SequenceINN(2, 4, 4)
    for kind in (Fm.IRevNetDownsampling, Fm.HaarUpsampling, Fm.HaarDownsampling):
        model.append(Fm.AllInOneBlock, subnet_constructor=conv_subnet)
        model.append(kind)
    model.append(Fm.Flatten)
    for kind in (Fm.PermuteRandom, Fm.LearnedElementwiseScaling, Fm.InvAutoAct):
        model.append(kind)
    model.append(Fm.HouseholderPerm, n_reflections=2)
    model.append(Fm.GLOWCouplingBlock, subnet_constructor=subnet)
    return model, freia_calls((2, 4, 4), (32,))


@register
def freia_graph():
    label, nodes = Ff.ConditionNode(3), [Ff.InputNode(8)]

    def add(inputs, kind, conditions=None, **options):
        nodes.append(Ff.Node(inputs, kind, options, conditions))
        return nodes[-1]

    def couplings(node):
        for _ in range(2):
            node = add(node, Fm.GLOWCouplingBlock, label, subnet_constructor=subnet)
        return node

    split = add(add(couplings(nodes[0]), Fm.ActNorm), Fm.Split)
    last = couplings(add([couplings(split.out0).out0, couplings(split.out1).out0], Fm.Concat))
    model = Ff.GraphINN([*nodes, label, Ff.OutputNode(last)])
    return condition(model, 6, 3), freia_calls((8,), conditions=lambda model: model.condition)


@register
def freia_iterative():
    model = Ff.SequenceINN(4)
    for _ in range(2):
        model.append(Fm.AllInOneBlock, subnet_constructor=subnet)
        model.append(Fm.AllInOneBlock, subnet_constructor=subnet)
        model.append(Fm.IResNetLayer, jacobian_iterations=6, fixed_point_iterations=3)
    return model, freia_calls((4,))


# zuko


def zuko_flow(kind, **options):
    model, x = kind(4, 3, **options), torch.randn(6, 4)
    return condition(model, 6, 3), {
        "log_prob": lambda model: model(model.condition.tanh()).log_prob(x).mean(),
        "rsample": lambda model: model(model.condition).rsample((2,)).sin().mean(),
        "rsample_and_log_prob": lambda model: score(*model(model.condition[0]).rsample_and_log_prob((6,))),
    }


SPLINE = {"univariate": zuko.transforms.MonotonicRQSTransform, "shapes": [(4,), (4,), (3,)]}
FLOWS["zuko_realnvp"] = lambda: zuko_flow(zuko.flows.RealNVP, transforms=4, hidden_features=[8])
FLOWS["zuko_spline_coupling"] = lambda: zuko_flow(zuko.flows.NICE, transforms=4, hidden_features=[8], **SPLINE)
for name in ("MAF", "NSF", "GF"):
    FLOWS[f"zuko_{name}"] = functools.partial(zuko_flow, getattr(zuko.flows, name), transforms=2, hidden_features=[8])
for name in ("NAF", "UNAF"):
    FLOWS[f"zuko_{name}"] = functools.partial(
        zuko_flow, getattr(zuko.flows, name), transforms=2, passes=1, signal=2, network={"hidden_features": [4]}
    )


@register
def zuko_mixed():
    def build(features, context):
        lazy, flows, transforms = zuko.lazy.UnconditionalTransform, zuko.flows, zuko.transforms
        layers = [
            lazy(torch.distributions.AffineTransform, torch.tensor(0.5), torch.tensor(2.0), buffer=True),
            flows.GeneralCouplingTransform(features, context, hidden_features=[8]).inv,
            lazy(transforms.RotationTransform, torch.randn(features, features)),
            flows.ElementWiseTransform(features, context, hidden_features=[8]),
            flows.MaskedAutoregressiveTransform(features, context, hidden_features=[8]).inv,
            lazy(transforms.PermutationTransform, torch.randperm(features), buffer=True),
            lazy(transforms.LULinearTransform, torch.eye(features) + torch.randn(features, features) / 8),
        ]
        return flows.Flow(layers, flows.MAF(features).base)

    return zuko_flow(build)


# normflows


def normflows_flow(layers, samples=True, scores=True):
    model = nf.NormalizingFlow(nf.distributions.DiagGaussian(4), layers, nf.distributions.DiagGaussian(4))
    x, calls = torch.randn(6, 4), {}
    if scores:
        calls["forward_kld"] = lambda model: model.forward_kld(x)
    if samples:
        calls["reverse_kld"] = lambda model: model.reverse_kld(6, score_fn=not scores)
    return model, calls


@register
def normflows_couplings():
    flows = nf.flows
    return normflows_flow(
        [
            flows.MaskedAffineFlow(torch.tensor([0.0, 1, 0, 1]), subnet(4, 4, 0.2), subnet(4, 4)),
            flows.ActNorm(4),
            flows.AffineCouplingBlock(subnet(2, 4, 0.2), split_mode="channel_inv"),
            flows.Permute(4),
            flows.Composite([flows.LULinearPermute(4), flows.Reverse(flows.InvertibleAffine(4))]),
            flows.Split(),
            flows.AffineCoupling(subnet(2, 4)),
            flows.Merge(),
            flows.AffineCouplingBlock(subnet(2, 2), scale=False),
        ]
    )


@register
def normflows_splines():
    coupled, autoregressive = nf.flows.CoupledRationalQuadraticSpline, nf.flows.AutoregressiveRationalQuadraticSpline
    layers = [kind(4, 1, 8, num_context_channels=3) for kind in (coupled, coupled, autoregressive, coupled)]
    model, x = nf.ConditionalNormalizingFlow(nf.distributions.DiagGaussian(4), layers), torch.randn(6, 4)
    return condition(model, 6, 3), {
        "forward_kld": lambda model: model.forward_kld(x, model.condition),
        "sample": lambda model: score(*model.sample(6, model.condition)),
    }


@register
def normflows_glow():
    levels = [
        [*(nf.flows.GlowBlock(channels, 4, net_actnorm=True, init_zeros=False) for _ in range(2)), nf.flows.Squeeze()]
        for channels in (8, 4)
    ]
    bases = [nf.distributions.ClassCondDiagGaussian(shape, 2) for shape in ((8, 2, 2), (2, 4, 4))]
    model = nf.MultiscaleFlow(bases, levels, [nf.flows.Merge()], nf.transforms.Shift())  # which works in place
    x, y = torch.randn(6, 1, 8, 8), torch.arange(6) % 2
    return model, {
        "forward_kld": lambda model: model.forward_kld(x.clone(), y),
        "sample": lambda model: score(*model.sample(6, y)),
    }


@register
def normflows_without_inverses():
    target = nf.distributions.DiagGaussian(4, trainable=False)
    hamiltonian = nf.flows.HamiltonianMonteCarlo(target, 2, torch.full((4,), -1.0), torch.zeros(4))
    layers = [nf.flows.Planar((4,)), hamiltonian, nf.flows.Radial((4,)), nf.flows.BatchNorm()]
    return normflows_flow([*layers, *(nf.flows.AffineConstFlow((4,)) for _ in range(8))], scores=False)


@register
def normflows_residual():
    """Their estimates of the log-determinant draw from NumPy."""
    nets = [nf.nets.LipschitzMLP([4, 8, 4], init_zeros=False) for _ in range(3)]
    return normflows_flow([nf.flows.Residual(net, reduce_memory=net is not nets[1]) for net in nets], samples=False)


# nflows


def nflows_flow(layers, shape=(4,), context=(3,), latent_shape=None, samples=True):
    base = nflows.distributions.StandardNormal(latent_shape or shape)
    model, x = nflows.flows.Flow(nt.CompositeTransform(layers), base, nn.Tanh()), torch.randn(6, *shape)
    calls = {"log_prob": lambda model: model.log_prob(x, model.condition).mean()}
    if samples:
        calls["sample_and_log_prob"] = lambda model: score(*model.sample_and_log_prob(2, model.condition))
    return condition(model, 6, *context), calls


def nflows_coupling(kind, index=0, **options):
    net = functools.partial(ResidualNet, hidden_features=8, context_features=3, num_blocks=1, dropout_probability=0.2)
    return kind((torch.arange(4) + index) % 2, net, **options)


@register
def nflows_couplings():
    return nflows_flow(
        [
            nflows_coupling(nt.AffineCouplingTransform),
            nt.ActNorm(4),
            nt.IdentityTransform(),
            nt.RandomPermutation(4),
            nt.InverseTransform(nflows_coupling(nt.AdditiveCouplingTransform)),
            nt.LULinear(4),
            nt.MaskedAffineAutoregressiveTransform(4, 8, 3, 1),
            on_the_cpu(nt.SVDLinear, 4, 2),
            nflows_coupling(nt.AffineCouplingTransform, 1),
        ]
    )


def nflows_spline_layers(*names):
    kinds = [getattr(nt, f"Piecewise{name}CouplingTransform") for name in names]
    options = {"tails": "linear", "tail_bound": 2, "num_bins": 4, "apply_unconditional_transform": True}
    return [nflows_coupling(kind, index, **options) for index, kind in enumerate(kinds)]


@register
def nflows_splines():
    return nflows_flow(nflows_spline_layers("RationalQuadratic", "Linear", "Linear", "RationalQuadratic", "Linear"))


@register
def nflows_quadratic_splines(samples=False):
    """In float32, plain autograd's own gradient through sampling is too unsteady to compare with."""
    return nflows_flow(nflows_spline_layers(*5 * ["Quadratic"]), samples=samples)


@register
def nflows_batch_norm():
    layers = [
        each for index in range(3) for each in (nflows_coupling(nt.AffineCouplingTransform, index), nt.BatchNorm(4))
    ]
    return nflows_flow(layers, samples=False)


@register
def nflows_multiscale():
    multiscale = nt.MultiscaleCompositeTransform(2)
    for shape in ((4, 2, 2), (8, 1, 1)):
        net = functools.partial(ConvResidualNet, hidden_channels=4, num_blocks=1)
        coupling = nt.AffineCouplingTransform(torch.arange(shape[0]) % 2, net)
        layers = [nt.SqueezeTransform(), nt.ActNorm(shape[0]), nt.OneByOneConvolution(shape[0]), coupling]
        multiscale.add_transform(nt.CompositeTransform(layers), shape)
    x, z = torch.randn(6, 1, 4, 4), torch.randn(6, 16)
    return multiscale, {
        "forward": lambda model: score(*model(x)),
        "inverse": lambda model: score(*model.inverse(z)),
    }


def on_the_cpu(layer, *args):
    with torch.device("cpu"):
        return layer(*args)


def twins(name, **options):
    """Two equal models, and their calls. The weights are moved, since many layers start as the identity."""
    torch.manual_seed(0)
    numpy.random.seed(0)
    model, calls = FLOWS[name](**options)
    model.to(torch.get_default_device())  # Some layers make their weights on the CPU, whatever the default.
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter += torch.randn_like(parameter) / 20
    return model, copy.deepcopy(model), calls


def train_step(model, call):
    """Returns the loss, the gradients, and the next random numbers."""
    torch.manual_seed(1)
    numpy.random.seed(1)
    model.zero_grad()
    (loss := call(model)).backward()
    gradients = [torch.zeros_like(each) if each.grad is None else each.grad for each in model.parameters()]
    return loss.detach(), gradients, (torch.rand(()).item(), numpy.random.rand())
