"""A convolutional layer as Darknet writes it: descriptors, algorithms, one workspace, resizing."""

import cupy as cp

from cudnn_select import lowlevel as ll

PASSES = ("forward", "backward_data", "backward_filter")


class ConvolutionalLayer:
    def __init__(self, handle: ll.Handle, weights: cp.ndarray, workspace_limit: int) -> None:
        self.weights, self.limit = weights, workspace_limit
        self.weight_updates = cp.zeros_like(weights)
        pad = weights.shape[-1] // 2
        conv = ll.ConvolutionDescriptor((pad, pad), math_type=ll.MathType.FMA_MATH)
        x, w, y = ll.TensorDescriptor(), ll.FilterDescriptor(weights.shape), ll.TensorDescriptor()
        self.cudnn = ll.Convolution(handle, x, w, conv, y)

    def resize(self, batch: int, height: int, width: int) -> None:
        cudnn = self.cudnn
        cudnn.x.set((batch, self.weights.shape[1], height, width))
        cudnn.y.set(cudnn.conv.output_shape(cudnn.x, cudnn.w))
        preference = ll.Preference.SPECIFY_WORKSPACE_LIMIT
        chosen = {pass_: cudnn.choose_algorithm(pass_, preference, self.limit) for pass_ in PASSES}
        self.algorithms = {pass_: result.algorithm for pass_, result in chosen.items()}
        self.workspace = cp.empty(max(result.workspace for result in chosen.values()), cp.uint8)
        self.output = cp.empty(cudnn.y.shape, cp.float32)

    def _run(self, pass_: str, x: cp.ndarray, w: cp.ndarray, y: cp.ndarray, beta: float) -> None:
        self.cudnn.run(pass_, self.algorithms[pass_], x, w, y, self.workspace, beta=beta)

    def forward(self, x: cp.ndarray) -> None:
        self._run("forward", x, self.weights, self.output, beta=0)

    def backward(self, x: cp.ndarray, delta: cp.ndarray, previous_delta: cp.ndarray) -> None:
        self._run("backward_filter", x, self.weight_updates, delta, beta=1)
        self._run("backward_data", previous_delta, self.weights, delta, beta=1)


layer = ConvolutionalLayer(ll.Handle(), cp.ones((16, 3, 3, 3), cp.float32), 8 * 2**20)
for side in (32, 64):
    layer.resize(4, side, side)
    images = cp.ones((4, 3, side, side), cp.float32)
    gradient = cp.zeros_like(images)
    layer.forward(images)
    layer.backward(images, cp.ones_like(layer.output), gradient)
    print(side, *layer.algorithms.values(), f"{layer.workspace.nbytes} bytes of workspace")
    assert round(float(layer.output[0, 0, 5, 5])) == 3 * 9
    assert round(float(gradient[0, 0, 5, 5])) == 16 * 9
assert round(float(layer.weight_updates[0, 0, 1, 1])) == 4 * (32**2 + 64**2)
