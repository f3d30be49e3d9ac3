"""Small cache entries for tests."""

from on_gpu import plain

from cudnn_select.tuning.choice import Trial
from cudnn_select.tuning.ranking import Effort, Ranking
from cudnn_select.tuning.store.format1 import Key

ANY = Effort(0)
FIRST_KINDS = frozenset(["gemm", "depthwise", "subsample", "transpose", "flip", "pad", "fold"])


def key(n=1):
    return Key(plain(n=n), False, False, "NVIDIA H200", 132, 91900, 13, "")


def ranking(name="engine1", effort=Effort(1.0)):  # noqa: B008 - it is frozen
    timed = Trial(name, 512, 1e-5, 8e-6, checked=True, notes=("TENSOR_CORE",))
    return Ranking((timed, Trial("flip/*", dropped="too slow")), effort, FIRST_KINDS)
