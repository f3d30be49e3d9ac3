import numpy as np
import pytest

from cudnn_select.errors import ArgumentError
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
