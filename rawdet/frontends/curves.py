"""The pointwise front-ends of "Raw or Cooked?" (Ljungbergh et al., SCIA 2023)."""

from __future__ import annotations

import math

import torch
from torch import Tensor, nn

from rawdet.frontends.base import OUTPUT_WHITE, Frontend
from rawdet.frontends.conditional import can_branch_on_value, is_untracked_cpu_float32
from rawdet.frontends.demosaic import BilinearDemosaic
from rawdet.frontends.registry import register_frontend
from rawdet.utils.errors import RawError

TWELVE_BIT_WHITE_LEVEL = 4095.0
_MAX_ERF_SIGMAS = 10.0  # from μ to the nearest level; further out, gradients overflow in float32
_ERFC_TAIL_START = 1.0
_ERFC_TERM_COUNT = 24  # the relative error is then below 1e-5


def box_cox(x: Tensor, exponent: Tensor) -> Tensor:
    """Return ((x + 1)^λ − 1) / λ, with an accurate value and gradient also at and near λ = 0.

    Args:
        x: non-negative values of any shape.
        exponent: the scalar λ.
    """
    use_closed_form = exponent.abs() >= 0.01
    if is_untracked_cpu_float32(x) and is_untracked_cpu_float32(exponent) and exponent.abs() >= 0.1:
        return (x + 1).log2_().mul_(exponent).exp2_().sub_(1).div_(exponent)  # five times as fast
    log = torch.log1p(x)
    t = exponent * log

    def evaluate_closed_form(divisor: Tensor) -> Tensor:
        # ONNX has no expm1.
        return (torch.exp(t) - 1 if torch.jit.is_tracing() else torch.expm1(t)) / divisor

    def evaluate_series() -> Tensor:
        # The Taylor series of expm1(t) / t. Near λ = 0, |t| < 0.17 even for 24-bit counts.
        return log * (1 + t / 2 * (1 + t / 3 * (1 + t / 4 * (1 + t / 5 * (1 + t / 6)))))

    if can_branch_on_value(exponent):
        return evaluate_closed_form(exponent) if use_closed_form else evaluate_series()
    nonzero_divisor = torch.where(use_closed_form, exponent, 1.0)
    return torch.where(use_closed_form, evaluate_closed_form(nonzero_divisor), evaluate_series())


def safe_pow(x: Tensor, exponent: Tensor) -> Tensor:
    """Return x^exponent where x > 0, and 0 elsewhere, which avoids the infinite gradient at 0."""
    return torch.exp(exponent * torch.log(x.clamp(min=1e-12))) * (x > 0)


def compute_erfc(x: Tensor) -> Tensor:
    """Return 1 − erf(x), with a small relative error also where erf(x) rounds to 1."""
    if not torch.jit.is_tracing():
        return torch.erfc(x)
    # ONNX has no erfc, so the tail is Laplace's continued fraction.
    tail = x.clamp(min=_ERFC_TAIL_START)
    denominator = tail
    for index in range(_ERFC_TERM_COUNT, 0, -1):
        denominator = tail + index / 2 / denominator
    rounded = (16 * tail).floor() / 16  # its square is exact in float32
    gaussian = torch.exp(-rounded * rounded) * torch.exp((rounded - tail) * (rounded + tail))
    tail_value = gaussian / (math.sqrt(math.pi) * denominator)
    return torch.where(x < _ERFC_TAIL_START, 1 - torch.erf(x), tail_value)


class CurveFrontend(Frontend):
    """The base class of front-ends that apply one function F to every pixel.

    Args:
        rescale: map black to 0 and white to 255. If False, the output is the value of F itself.
        input_scale: the argument of F at white: 4095 for 12-bit counts, 1 for normalized values.

    Raises:
        RawError: if `input_scale` is not positive.
    """

    outputs_mosaic = True

    def __init__(self, rescale: bool, input_scale: float) -> None:
        super().__init__()
        if not input_scale > 0:
            raise RawError(f"front-end option input_scale must be above 0, got {input_scale}")
        self.rescale = rescale
        self.input_scale = float(input_scale)

    def apply_formula(self, x: Tensor) -> Tensor:
        """Return F(x) for x ≥ 0."""
        raise NotImplementedError

    def apply_signed_formula(self, x: Tensor) -> Tensor:
        """Return F(x) for any x, including the negative values of noise below the black level."""
        return self.apply_formula(x)

    def apply_rescalable_formula(self, x: Tensor) -> Tensor:
        """Return a·F(x) + b for x ≥ 0, with any a > 0 and b that preserve precision."""
        return self.apply_formula(x)

    def curve(self, linear: Tensor) -> Tensor:
        """Return the output for `linear` values of any shape, with black at 0 and white at 1."""
        if not self.rescale:
            return self.apply_signed_formula(linear * self.input_scale)
        # Unlike `new_tensor`, `arange` needs no host-to-device copy.
        endpoints = torch.arange(2, dtype=linear.dtype, device=linear.device)
        black, white = self.apply_rescalable_formula(endpoints * self.input_scale).unbind()
        output_range = (white - black).clamp(min=1e-12)
        values = self.apply_rescalable_formula(linear.clamp(min=0) * self.input_scale)
        return (values - black) * (OUTPUT_WHITE / output_range)

    def process_mosaic(self, mosaic: Tensor, color: Tensor | None) -> Tensor:
        return self.curve(mosaic).expand(-1, 3, -1, -1)

    def extra_repr(self) -> str:
        return f"rescale={self.rescale}, input_scale={self.input_scale:g}"


@register_frontend("identity")
class Identity(CurveFrontend):
    """F(x) = x, the paper's "naive RAW" baseline."""

    def __init__(self, rescale: bool = True, input_scale: float = TWELVE_BIT_WHITE_LEVEL) -> None:
        super().__init__(rescale, input_scale)

    def apply_formula(self, x: Tensor) -> Tensor:
        return x


@register_frontend("gamma")
class Gamma(CurveFrontend):
    """F(x) = x^γ after bilinear demosaicing. `gamma` is the initial value of the learned γ."""

    outputs_mosaic = False

    def __init__(self, rescale: bool = True, input_scale: float = 1.0, gamma: float = 1.0) -> None:
        super().__init__(rescale, input_scale)
        self.demosaic = BilinearDemosaic()
        self.gamma = nn.Parameter(torch.tensor(float(gamma)))

    def apply_formula(self, x: Tensor) -> Tensor:
        return safe_pow(x, self.gamma)

    def process_mosaic(self, mosaic: Tensor, color: Tensor | None) -> Tensor:
        return self.curve(self.demosaic(mosaic))


@register_frontend("erf")
class Erf(CurveFrontend):
    """F(x) = erf((x − μ) / (√2 σ)). `mu` and `sigma` initialize the learned μ and σ."""

    def __init__(
        self, rescale: bool = True, input_scale: float = 1.0, mu: float = 1.0, sigma: float = 1.0
    ) -> None:
        super().__init__(rescale, input_scale)
        self.mu = nn.Parameter(torch.tensor(float(mu)))
        self.sigma = nn.Parameter(torch.tensor(float(sigma)))

    def apply_formula(self, x: Tensor) -> Tensor:
        return torch.erf(self._standardize(x, self.sigma.abs()))

    def apply_rescalable_formula(self, x: Tensor) -> Tensor:
        # Training in low light moves μ several σ below black, where erf rounds to 1 at every level.
        sign = torch.where(self.mu < self.input_scale / 2, 1.0, -1.0)
        nearest_level = self.mu.clamp(0.0, self.input_scale)
        sigma = torch.maximum(self.sigma.abs(), (nearest_level - self.mu).abs() / _MAX_ERF_SIGMAS)
        scale = compute_erfc(sign * self._standardize(nearest_level, sigma)).detach()
        return compute_erfc(sign * self._standardize(x, sigma)) * (-sign / scale)

    def _standardize(self, x: Tensor, sigma: Tensor) -> Tensor:
        return (x - self.mu) / (math.sqrt(2) * sigma.clamp(min=1e-6))


@register_frontend("yeo_johnson")
class YeoJohnson(CurveFrontend):
    """F(x) = ((x + 1)^λ − 1) / λ, with Yeo and Johnson's mirrored branch for x < 0.

    `lmbda` is the initial value of the learned λ.
    """

    def __init__(
        self, rescale: bool = True, input_scale: float = TWELVE_BIT_WHITE_LEVEL, lmbda: float = 0.35
    ) -> None:
        super().__init__(rescale, input_scale)
        self.lmbda = nn.Parameter(torch.tensor(float(lmbda)))

    def apply_formula(self, x: Tensor) -> Tensor:
        return box_cox(x, self.lmbda)

    def apply_signed_formula(self, x: Tensor) -> Tensor:
        positive_part = x.clamp(min=0)
        return box_cox(positive_part, self.lmbda) - box_cox(positive_part - x, 2 - self.lmbda)
