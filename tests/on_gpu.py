"""Runs problems through the public layers and holds the results against the reference."""

import contextlib
import os
import subprocess
import sys
import textwrap

import numpy as np
from reference import (
    activated,
    assert_close,
    blended,
    exactly,
    flags,
    having,
    random_array,
    random_operands,
    scalars_of,
)

from cudnn_select import CudnnSelectError
from cudnn_select.activations import argument
from cudnn_select.candidates import registry
from cudnn_select.candidates.builder import Builder
from cudnn_select.candidates.cudnn.engine import ranked_engines
from cudnn_select.candidates.kind import Candidate, innermost
from cudnn_select.candidates.lowering import lower
from cudnn_select.conv import LAYERS
from cudnn_select.lowlevel import DeviceProfile
from cudnn_select.policy import Policy
from cudnn_select.problem import Problem
from cudnn_select.runtime.context import current_context
from cudnn_select.runtime.cuda import cupy
from cudnn_select.runtime.hardware import Hardware


def plain(pass_="forward", *, n=2, c=8, k=16, size=(9, 10), kernel=3, stride=1, pad=1, **rest):
    rank = len(size)
    geometry = (kernel,) * rank, (stride,) * rank, ((pad, pad),) * rank, (1,) * rank
    return having(Problem(pass_, n, c, k, size, *geometry), **rest)


def builder(**policy):
    context = current_context()
    return Builder(context.handle, context.hardware, Policy(**policy))


def solver_kind(name):
    return next(each for each in registry.SOLVERS if each.kind == name)


def layer_for(p, **options):
    """A layer whose axes are in the problem's memory order."""
    return LAYERS[p.rank, False](
        stride=p.stride,
        padding=p.padding,
        dilation=p.dilation,
        groups=p.groups,
        mode="convolution" if p.mirrored else "cross_correlation",
        layout="NHWC" if p.channels_last else "NCHW",
        **options,
    )


class Case:
    """A problem's random operands on the GPU, and its right result."""

    def __init__(self, problem):
        # An ordinary layer has a bias only in its forward pass.
        self.p = p = having(problem, bias=flags(problem).bias and problem.pass_ == "forward")
        self.host = self.operands()
        self.alpha, self.beta = scalars_of(p)
        self.a, self.b, self.bias, self.old = map(self.upload, self.host)
        self.more, result = {}, blended(p, *self.host, self.alpha, self.beta)
        if flags(p).residual:
            result += exactly(residual := self.residual(result.shape))
            self.more["residual"] = self.upload(residual)
        if flags(p).activation:
            self.more["activation"] = argument(flags(p).activation, 0.25)
        self.expected = self.outward(activated(result, self.more.get("activation")))

    def operands(self):
        return random_operands(self.p)

    def residual(self, shape):
        return random_array(shape, self.p.dtype, 4)

    def outward(self, array):
        return np.moveaxis(array, 1, -1) if self.p.channels_last and array.ndim > 1 else array

    def upload(self, array):
        return None if array is None else cupy().asarray(np.ascontiguousarray(self.outward(array)))

    def run(self, layer, out=None):
        if out is None and (self.beta or flags(self.p).wide):
            out = self.upload(self.host[3])
        third = self.bias if self.p.pass_ == "forward" else self.expected.shape
        method = getattr(layer, self.p.pass_)
        scalars = self.alpha, self.beta
        if flags(self.p).variable:
            scalars = [cupy().full((), each, "float32") if each else 0 for each in scalars]
        return method(
            self.a, self.b, third, out=out, alpha=scalars[0], beta=scalars[1], **self.more
        )

    def check(self, layer, precision=None):
        """Twice: the first call chooses, and the second takes the short path."""
        for out in (None, self.upload(self.host[3])):
            assert_close(self.run(layer, out), self.expected, precision or self.p.dtype)
        return layer.choice(self.p.pass_)


def first_precompiled(p, rewrites, fused=False, **policy):
    """The rewrites, with cuDNN's first engine for what they lead to."""
    chain, rules = registry.parse(f"{rewrites}/engine0".lstrip("/")).rewrites, builder(**policy)
    for engine in ranked_engines(innermost(chain, p), rules, fused):
        candidate = Candidate(chain, engine)
        with contextlib.suppress(CudnnSelectError):
            if not candidate.compiles(p, rules) and not lower(candidate, p, rules).suspect:
                return candidate.name
    raise AssertionError(f"no engine runs {rewrites} of the {p}")


def pinned(p, name, **options):
    return layer_for(p, algo={p.pass_: name}, **options)


def offline_builder(**policy):
    profile = DeviceProfile.bundled()
    return Builder(profile, Hardware.from_profile(profile), Policy(**policy))


def in_new_process(code):
    start = "from on_gpu import *\nfrom cudnn_select import *\n"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-c", start + textwrap.dedent(code)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()
