import contextlib
import functools
import warnings

import numpy as np
import pytest

from cudnn_select.errors import ArgumentError, CudnnSelectWarning
from cudnn_select.workloads import load

onnx = pytest.importorskip("onnx")
helper = onnx.helper


def save(path, nodes, x_shape, **weights):
    tensors = [
        onnx.numpy_helper.from_array(np.ones(s, np.float16), name) for name, s in weights.items()
    ]
    x, y = (
        helper.make_tensor_value_info(n, onnx.TensorProto.FLOAT16, s)
        for n, s in (("x", x_shape), ("y", None))
    )
    model = helper.make_model(helper.make_graph(nodes, "net", [x], [y], tensors))
    model.opset_import.extend(helper.make_opsetid(name, 1) for name in ("ours", "com.microsoft"))
    onnx.save(model, path, save_as_external_data=True, location="weights.bin", size_threshold=0)
    path.with_name("weights.bin").unlink()
    return str(path)


@pytest.fixture
def model(tmp_path):
    nodes = [
        helper.make_node(
            "Conv", ["x", "a", "bias"], ["t"], "first", strides=[2, 2], pads=[1, 0, 2, 0]
        ),
        helper.make_node("Relu", ["t"], ["u"]),
        helper.make_node("Conv", ["u", "b"], ["v"], "same", group=2, auto_pad="SAME_LOWER"),
        helper.make_node("Conv", ["v", "b"], ["w"], "again", group=2, auto_pad="SAME_LOWER"),
        helper.make_node("ConvTranspose", ["w", "c"], ["y"], strides=[2, 2], output_shape=[34, 30]),
    ]
    shapes = {"a": (8, 3, 3, 3), "bias": (8,), "b": (8, 4, 2, 2), "c": (8, 5, 3, 3)}
    return save(tmp_path / "net.onnx", nodes, ["N", 3, "H", "W"], **shapes)


def test_a_model_without_its_external_weights(model):
    first, same, up = load.settled(load.read(model, None, {"": (4, 3, 32, 32)}))
    assert (first.name, first.bias, first.dtype, first.padding) == (
        "first",
        True,
        "float16",
        ((1, 2), (0, 0)),
    )
    assert (same.count, same.x_shape, same.groups, same.padding) == (
        2,
        (4, 8, 17, 15),
        2,
        ((1, 0),) * 2,
    )
    assert up.geometry.output_shape(up.problem("forward")) == (4, 5, 34, 30)
    assert up.padding == ((1, 0), (1, 0))
    assert load.read(model, 9, {"x": (4, 3, 32, 32)})[-1].n == 9


def test_open_dimensions_ask_for_the_right_flag(model, tmp_path):
    with pytest.raises(ArgumentError, match=r"node 'first'.* is 2x3x\?x\?; give --input-shape"):
        load.read(model, 2)
    with pytest.raises(ArgumentError, match=r"with an input of .*: x"):
        load.read(model, None, {"image": (1, 3, 8, 8)})
    path = save(
        tmp_path / "b.onnx", [helper.make_node("Conv", ["x", "a"], ["y"])], ["N", 1, 9], a=(2, 1, 3)
    )
    with pytest.raises(ArgumentError, match="give --batch"):
        load.read(path)
    assert load.read(path, 5)[0].x_shape == (5, 1, 9)


@pytest.mark.parametrize("content", [b"", b"name,c\n", b"\x08\x07\x3a\xff\xff"])
def test_a_file_that_is_no_model(tmp_path, content):
    (tmp_path / "net.onnx").write_bytes(content)
    with pytest.raises(ArgumentError, match=r"net\.onnx"):
        load.read(str(tmp_path / "net.onnx"))


def conv(x, y, w="a", **options):
    return helper.make_node("Conv", [x, w], [y], y, **options)


def constant(name, values, dtype=np.int64):
    return helper.make_node(
        "Constant", [], [name], value=onnx.numpy_helper.from_array(np.array(values, dtype))
    )


def exported(path, model, *shapes):
    torch = pytest.importorskip("torch")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(model.eval(), tuple(map(torch.ones, shapes)), path, dynamo=False)
    return str(path)


def test_a_static_export_is_read_whole_and_follows_the_batch(tmp_path):
    torch = pytest.importorskip("torch")
    nn = torch.nn

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.first = nn.Conv2d(3, 8, 3, padding=1, padding_mode="reflect")
            self.norm, self.other = nn.GroupNorm(2, 8), nn.Conv2d(1, 4, 1)
            self.rest = nn.ModuleList(nn.Conv2d(4, 4, 1) for _ in range(4))

        def forward(self, x, second):
            y = self.norm(self.first(x))
            left, right = y.view(2, 2, 4, 6, 5).transpose(1, 2).reshape(2, -1, 6, 5).chunk(2, 1)
            y = nn.functional.silu(self.rest[0](left) + self.other(second))
            y = nn.functional.gelu(self.rest[1](y * right))
            return nn.functional.leaky_relu(self.rest[3](nn.functional.relu6(self.rest[2](y))), 0.2)

    path = exported(tmp_path / "a.onnx", Model(), (2, 3, 6, 5), (2, 1, 6, 5))
    layers = load.read(path, 7)
    assert [each.x_shape for each in layers] == [
        (7, 3, 8, 7),
        (7, 4, 6, 5),
        (7, 1, 6, 5),
        *[(7, 4, 6, 5)] * 3,
    ]
    assert [each.residual for each in layers] == [False, True] + [False] * 4
    assert [each.activation for each in layers] == [
        None,
        "silu",
        None,
        "gelu",
        "relu6",
        ("leaky_relu", 0.2),
    ]
    assert {each.n for each in load.read(path)} == {2}


def test_what_cannot_be_read_is_named(tmp_path):
    nodes = [
        conv("x", "good"),
        helper.make_node("Mystery", ["good"], ["t"], domain="ours"),
        conv("t", "lost"),
        helper.make_node("ConvInteger", ["x", "a"], ["whole"], "whole"),
        constant("shape", [1, 2, 8]),
        helper.make_node("Reshape", ["x", "shape"], ["fixed"]),
        conv("fixed", "y"),
    ]
    path = save(tmp_path / "a.onnx", nodes, [1, 2, 8], a=(2, 2, 1))
    with pytest.warns(CudnnSelectWarning) as caught:
        assert [(each.name, each.x_shape) for each in load.read(path, None, {"": (3, 2, 9)})] == [
            ("good", (3, 2, 9))
        ]
    said = [str(each.message).partition("node ")[2] for each in caught]
    assert [each.partition(" is skipped")[0] for each in said] == ["'lost'", "'whole'", "'y'"]
    assert "quantised" in said[1]


def test_weights_that_come_from_the_input_do_not_follow_the_batch(tmp_path):
    nodes = [helper.make_node("Relu", ["x"], ["w"]), conv("x", "y", "w")]
    with pytest.warns(CudnnSelectWarning, match="'y' cannot follow the batch"):
        assert load.read(save(tmp_path / "a.onnx", nodes, [1, 2, 8], a=(1,)), 4)[0].n == 1


def test_fused_convolutions_keep_their_epilogue(tmp_path):
    fused = functools.partial(helper.make_node, "FusedConv", domain="com.microsoft")
    nodes = [
        fused(["x", "a", "", "x"], ["t"], activation="Relu"),
        fused(["t", "a"], ["y"], activation="LeakyRelu", activation_params=[0.25], strides=[2]),
    ]
    layers = load.read(save(tmp_path / "a.onnx", nodes, [1, 2, 8], a=(2, 2, 1)))
    assert [(each.residual, each.activation, each.stride) for each in layers] == [
        (True, "relu", (1,)),
        (False, ("leaky_relu", 0.25), (2,)),
    ]


@pytest.mark.parametrize(("known", "expected"), [(True, "light"), (False, "heavy")])
def test_one_branch_of_an_if_is_counted(tmp_path, known, expected):
    def branch(name, w):
        result = helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT16, None)
        return helper.make_graph([conv("x", name, w)], name, [], [result])

    nodes = [
        constant("flag", True, bool) if known else helper.make_node("Cast", ["x"], ["flag"], to=9),
        helper.make_node(
            "If",
            ["flag"],
            ["y"],
            then_branch=branch("light", "a"),
            else_branch=branch("heavy", "b"),
        ),
    ]
    path = save(tmp_path / "a.onnx", nodes, [1, 2, 8], a=(2, 2, 1), b=(2, 2, 3))
    with contextlib.nullcontext() if known else pytest.warns(CudnnSelectWarning, match="heavier"):
        assert [(each.name, each.n) for each in load.read(path, 5)] == [(expected, 5)]


def test_a_long_chain_of_computed_reshapes_needs_few_rounds(tmp_path, monkeypatch):
    nodes, last = [], "x"
    for i in range(40):
        nodes += [
            helper.make_node("Conv", [last, "a"], [f"c{i}"], pads=[1, 1]),
            helper.make_node("Shape", [f"c{i}"], [f"s{i}"]),
            helper.make_node("Max", [f"s{i}", f"s{i}"], [f"m{i}"]),  # which onnx does not follow
            helper.make_node("Reshape", [f"c{i}", f"m{i}"], [last := f"r{i}"]),
        ]
    path = save(
        tmp_path / "a.onnx",
        [*nodes, helper.make_node("Relu", [last], ["y"])],
        [1, 2, 9],
        a=(2, 2, 3),
    )
    rounds, infer = [], onnx.shape_inference.infer_shapes
    monkeypatch.setattr(
        onnx.shape_inference, "infer_shapes", lambda *a, **k: rounds.append(1) or infer(*a, **k)
    )
    assert [layer.x_shape for layer in load.read(path)] == [(1, 2, 9)] * 40
    assert len(rounds) <= 3


@pytest.mark.parametrize(
    ("options", "read"), [({}, "silu"), ({"alpha": 1.0}, "silu"), ({"alpha": 2.0}, None)]
)
def test_swish_is_silu_unless_it_has_another_slope(tmp_path, options, read):
    nodes = [
        helper.make_node("Conv", ["x", "a"], ["t"]),
        helper.make_node("Swish", ["t"], ["y"], **options),
    ]
    assert load.read(save(tmp_path / "a.onnx", nodes, [1, 2, 9], a=(2, 2, 3)))[0].activation == read


def test_a_model_that_memory_cannot_hold_says_so(model, monkeypatch):
    def starve(*_, **__):
        raise MemoryError

    monkeypatch.setattr(onnx, "load", starve)
    with pytest.raises(ArgumentError, match="too little memory"):
        load.read(model)
