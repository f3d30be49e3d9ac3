"""The layers' arguments, which need no GPU."""

import copy
import pickle

import numpy as np
import pytest

from cudnn_select import Cache, Conv1d, Conv2d, Conv3d, ConvTranspose1d, CudnnSelectError
from cudnn_select.calls import scalars
from cudnn_select.geometry import Geometry
from cudnn_select.policy import parse_size
from cudnn_select.runtime.arrays import is_channels_last
from cudnn_select.tuning.algo import by_pass


def test_pytorchs_positional_arguments_fail_and_say_why():
    with pytest.raises(TypeError, match="holds no weights"):
        Conv2d(3, 64, 3)


@pytest.mark.parametrize(
    ("arguments", "kind", "message"),
    [
        ({"stride": 0}, ValueError, "stride must be at least 1"),
        ({"stride": 1.5}, TypeError, "stride takes ints"),
        ({"dilation": (1, 2, 3)}, ValueError, "each of the 2 axes"),
        ({"padding": -1}, ValueError, "padding must be at least 0"),
        ({"padding": "SAME"}, ValueError, "'same'"),
        ({"padding": ((1, 2, 3), 0)}, ValueError, "pair"),
        ({"groups": True}, TypeError, "groups takes ints"),
        ({"layout": "NWHC"}, ValueError, "'NHWC'"),
        ({"mode": "conv"}, ValueError, "'convolution'"),
        ({"algo": "timmed"}, ValueError, "Did you mean 'timed'"),
        ({"algo": "fold/engine1"}, ValueError, "written like fold"),
        ({"algo": "classic:FAST"}, ValueError, "IMPLICIT_GEMM"),
        ({"algo": {"backward": "timed"}}, ValueError, "unknown pass"),
        ({"algo": 3}, TypeError, "algo takes a name"),
        ({"workspace_limit": "8 Mb/s"}, ValueError, "not a size"),
        ({"workspace_limit": -1}, ValueError, "negative"),
        ({"time_budget": float("nan")}, ValueError, "finite"),
        ({"allow_tf32": "no"}, TypeError, "True or False"),
        ({"cache": "folder"}, TypeError, r"Cache\('folder'\)"),
        ({"output_padding": 1}, ValueError, "transposed"),
    ],
)
def test_a_bad_argument_is_named(arguments, kind, message):
    with pytest.raises(kind, match=message) as caught:
        Conv2d(**arguments)
    assert isinstance(caught.value, CudnnSelectError)


def test_a_numpy_array_is_refused_before_anything_is_loaded():
    with pytest.raises(TypeError, match=r"dy is a numpy.ndarray.*cupy.asarray\(dy\)"):
        Conv1d().backward_data(np.ones((1, 1, 1)), np.ones((1, 1, 1)), (1, 1, 1))


@pytest.mark.parametrize(
    ("conv", "x", "w", "y"),
    [
        (Conv1d(padding="same", stride=2), (2, 3, 7), (4, 3, 4), (2, 4, 4)),
        (Conv1d(padding="full", dilation=2), (2, 3, 7), (4, 3, 3), (2, 4, 11)),
        (Conv2d(padding=(1, (0, 2)), groups=3), (0, 6, 5, 5), (3, 2, 3, 3), (0, 3, 5, 5)),
        (Conv3d(layout="NHWC", padding="valid"), (1, 4, 5, 6, 2), (7, 1, 2, 3, 2), (1, 4, 4, 4, 7)),
        (ConvTranspose1d(stride=2, padding=1, output_padding=1), (1, 4, 5), (4, 2, 3), (1, 2, 10)),
        (ConvTranspose1d(stride=3, padding="same", groups=2), (1, 4, 5), (4, 1, 2), (1, 2, 15)),
        (ConvTranspose1d(dilation=3, output_padding=2), (1, 4, 5), (4, 2, 2), (1, 2, 10)),
    ],
)
def test_output_shape(conv, x, w, y):
    assert conv.output_shape(x, w) == y


def test_same_padding_puts_the_odd_cell_after():
    problem = Geometry.of(1, padding="same").problem("forward", (1, 1, 8), (1, 1, 4), "float32")
    assert problem.padding == ((1, 2),)


@pytest.mark.parametrize(
    ("x", "w", "message"),
    [
        ((1, 3, 2, 9), (4, 3, 3, 3), "spans 3x3, more than the padded x, 2x9; add padding"),
        ((1, 5, 9, 9), (4, 3, 3, 3), "has 5 channels"),
        ((1, 3, 9, 9), (4, 3, 3), r"w has shape .* \(K, C/groups, H, W\)"),
        ((1, 3, 9, 9), (0, 3, 3, 3), "only the batch may be empty"),
    ],
)
def test_shapes_that_make_no_convolution(x, w, message):
    with pytest.raises(ValueError, match=message):
        Conv2d().prepare("forward", x, w, "float32")


def test_sizes():
    sizes = [parse_size(text) for text in ("8MiB", " 1.5 gb", "12", np.int64(7), None)]
    assert sizes == [8 * 2**20, 1_500_000_000, 12, 7, None]


def test_a_bare_pin_is_for_the_forward_pass_and_a_mode_for_all():
    algos = by_pass("flip/fold4x8/engine62:TILEK=1,TILE_SIZE=4")
    assert algos.pop("forward").name == "flip/fold4x8/engine62:TILE_SIZE=4,TILEK=1"
    assert set(algos.values()) == {"timed"}
    assert set(by_pass("classic:get").values()) == {"classic:get"}


def test_a_layer_can_be_copied_and_pickled(tmp_path):
    conv = Conv2d(stride=2, padding="same", workspace_limit="1KiB", cache=Cache(tmp_path))
    expected = (
        f"Conv2d(stride=(2, 2), padding='same', workspace_limit=1024, cache=Cache('{tmp_path}'))"
    )
    assert {repr(c) for c in (conv, copy.deepcopy(conv), pickle.loads(pickle.dumps(conv)))} == {
        expected
    }
    with pytest.raises(ValueError, match="has not run"):
        conv.choice()


@pytest.mark.parametrize("default", [False, True])
def test_memory_order_is_read_from_the_strides(default):
    def order(array):
        return is_channels_last(array.shape, array.strides, default)

    first, last = np.empty((2, 3, 4, 5)), np.empty((2, 4, 5, 3)).transpose(0, 3, 1, 2)
    assert [order(a) for a in (first, first[:, ::-1, ::2], last, last[..., ::-2])] == [0, 0, 1, 1]
    assert order(first[:, :1]) == order(last[:, :, :1, :1]) == default


class Named(Conv2d):
    def __init__(self, name, stride):
        super().__init__(stride=stride)
        self.name, self.stride = name, stride

    def forward(self, x):
        return self.name, x


class Further(Named):
    def forward(self, x):
        return super().forward(2 * x)


def test_a_subclass_keeps_its_attributes_its_forward_and_its_repr():
    layer = Named("edges", 2)
    for each in (layer, copy.copy(layer), copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert (each(1), each.stride, repr(each)) == (("edges", 1), 2, "Named(stride=(2, 2))")
    assert Further("more", 1)(1) == ("more", 2)


def test_arguments_can_be_read_but_not_changed():
    conv = Conv2d(stride=np.array(2), workspace_limit="9" * 400)
    assert (conv.stride, conv.groups, conv.algo, conv.allow_tf32) == ((2, 2), 1, "timed", False)
    with pytest.raises(CudnnSelectError, match="make another layer with stride=3"):
        conv.stride = 3
    assert not hasattr(conv, "strides")


@pytest.mark.parametrize(
    ("call", "said"),
    [
        (lambda: Conv2d(strides=2), "Did you mean 'stride'"),
        (lambda: Conv2d()(1, 2, act="relu"), "unknown argument 'act'"),
        (lambda: Conv2d().backward_data(1, 2, 3, bias=1), "unknown argument 'bias'"),
        (lambda: Conv2d().prepare("forward", 1, 2, "float32", layout="NHWC"), "'layout'"),
        (lambda: Conv2d(stride=np.array(1.5)), "stride takes ints"),
        (lambda: Conv2d(padding=[np.array(1.5), 1]), "padding takes ints"),
        (lambda: Conv2d(time_budget=10**400), "must be finite"),
        (lambda: Conv2d()(1, 2, alpha=10**400), "must be finite"),
        (lambda: Conv2d(time_budget=np.float32("inf")), "must be finite"),
        (lambda: Conv2d()(1, 2, alpha=np.float16("inf")), "must be finite"),
        (lambda: Conv2d(padding=2**32).output_shape((1, 1, 4, 4), (1, 1, 1, 1)), "too large"),
        (lambda: Conv2d(cache="choices"), "must be a Cache"),
        (lambda: Cache("~nobody-at-all/choices"), "home folder"),
    ],
)
def test_each_of_these_is_an_error_of_ours(call, said):
    with pytest.raises(CudnnSelectError, match=said):
        call()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", [np.float16, np.float32])
def test_a_narrow_numpy_number_is_taken_without_a_warning(kind):
    assert Conv2d(time_budget=kind(0.5)).time_budget == 0.5
    assert scalars.checked(kind(0.5), "alpha") == 0.5
