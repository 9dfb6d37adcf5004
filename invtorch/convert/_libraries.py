"""The adapters for the libraries whose layers map tensors to `(outputs, log_det)`."""

from __future__ import annotations

import functools
import inspect
from typing import Any

from torch import nn

from ._layer import Layer, Method, names


class FrEIA(Layer):
    """A layer has one method, and `rev` chooses the direction."""

    package, base = "FrEIA", "InvertibleModule"
    cheap = names(
        "_BaseCouplingBlock AllInOneBlock ActNorm LearnedElementwiseScaling InvAutoAct InvAutoActTwoSided "
        "InvertibleSigmoid PermuteRandom FixedLinearTransform Fixed1x1Conv HouseholderPerm OrthogonalTransform "
        "IRevNetDownsampling HaarDownsampling Flatten Reshape Split Concat"
    )
    frugal = names("IResNetLayer")

    def opposite(self, layer: nn.Module, original: Method) -> Method:
        return functools.partial(_with_rev_flipped, original)


def _with_rev_flipped(forward: Method, /, *args: Any, **kwargs: Any) -> Any:
    bound = inspect.signature(forward).bind(*args, **kwargs)
    bound.arguments["rev"] = not bound.arguments.get("rev", False)
    return forward(*bound.args, **bound.kwargs)


class _TwoMethods(Layer):
    methods = "forward", "inverse"

    def opposite(self, layer: nn.Module, original: Method) -> Method:
        return getattr(layer, "inverse" if self.method == "forward" else "forward")


class Normflows(_TwoMethods):
    package, base, set_up_flag = "normflows", "Flow", "data_dep_init_done"
    cheap = names(
        "AffineCouplingBlock AffineCoupling MaskedAffineFlow Coupling PiecewiseRationalQuadraticCDF AffineConstFlow "
        "CCAffineConst Logit PeriodicShift Permute _Permutation Invertible1x1Conv InvertibleAffine _LULinear "
        "LULinearPermute Split Squeeze"
    )
    frugal = names("Planar Radial HamiltonianMonteCarlo")


class Nflows(_TwoMethods):
    package, base, set_up_flag = "nflows", "Transform", "initialized"
    cheap = names(
        "CouplingTransform PiecewiseLinearCDF PiecewiseQuadraticCDF PiecewiseCubicCDF PiecewiseRationalQuadraticCDF "
        "ActNorm IdentityTransform PointwiseAffineTransform LeakyReLU Tanh LogTanh Sigmoid CauchyCDF Permutation "
        "LULinear QRLinear SVDLinear HouseholderSequence SqueezeTransform"
    )
