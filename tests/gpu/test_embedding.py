"""Foreign arrays, a host's stream and memory, and code written for cupy.cudnn."""

import itertools
import runpy
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
from on_gpu import Case, in_new_process, layer_for, plain
from reference import assert_close, blended, flags, random_operands

from cudnn_select import Cache, hosted
from cudnn_select.interop import cupy_cudnn
from cudnn_select.problem import PASSES
from cudnn_select.tuning.search.timer import _spin

pytestmark = pytest.mark.gpu


class ByInterface:
    def __init__(self, array, stream):
        self.array = array
        self.__cuda_array_interface__ = array.__cuda_array_interface__ | {"stream": stream.ptr}


class ByDlpack:
    def __init__(self, array, stream):
        self.array, self.stream = array, stream

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()

    def __dlpack__(self, **options):
        with self.stream:
            return self.array.__dlpack__(**options)


@pytest.mark.parametrize("foreign", [ByInterface, ByDlpack])
def test_a_foreign_array_is_waited_for_and_written_in_place(cp, foreign):
    case, theirs = Case(plain()), cp.cuda.Stream(non_blocking=True)
    conv, late = layer_for(case.p, algo="heuristic"), cp.zeros_like(case.a)
    case.check(conv)
    with theirs:
        _spin(0.2)
        late.data.copy_from_device_async(case.a.data, late.nbytes)
    with cp.cuda.Stream(non_blocking=True):
        result = conv(foreign(late, theirs), case.b, out=foreign(case.old, theirs))
        assert result.data.ptr == case.old.data.ptr
        assert_close(result, case.expected, "float32")


def test_the_stream_that_an_array_names_waits_for_our_work(cp):
    case, theirs = Case(plain()), cp.cuda.Stream(non_blocking=True)
    conv = layer_for(case.p, algo="heuristic")
    case.check(conv)
    with cp.cuda.Stream(non_blocking=True):
        _spin(0.2)
        conv(case.a, case.b, out=ByInterface(case.old, theirs))
    with theirs:
        assert_close(case.old, case.expected, "float32")


def test_an_out_whose_stream_cannot_be_named_is_finished_on_return(cp):
    case, theirs = Case(plain()), cp.cuda.Stream(non_blocking=True)
    conv = layer_for(case.p, algo="heuristic")
    case.check(conv)
    with cp.cuda.Stream(non_blocking=True) as ours:
        _spin(0.2)
        conv(case.a, case.b, out=ByDlpack(case.old, theirs))
        assert ours.done


@pytest.mark.parametrize("through", ["a layer", "cupy.cudnn"])
def test_a_torch_out_on_another_stream_waits_for_our_work(cp, through):
    torch = pytest.importorskip("torch")
    case, conv = Case(plain()), layer_for(plain(), algo="heuristic")
    options = {"auto_tune": False, "tensor_core": "never"}

    def convolve(out):
        if through == "a layer":
            return conv(case.a, case.b, out=out)
        return cupy_cudnn.convolution_forward(case.a, case.b, None, out, 1, 1, 1, 1, **options)

    convolve(case.old)
    with torch.cuda.stream(torch.cuda.Stream()):
        out = torch.zeros(case.expected.shape, device="cuda")
        with cp.cuda.Stream(non_blocking=True) as ours:
            _spin(0.2)
            convolve(out)
            assert not ours.done
        assert_close(out.cpu().numpy(), case.expected, "float32")


def test_a_lazily_negated_torch_view(cp):
    torch = pytest.importorskip("torch")
    case, conv = Case(plain()), layer_for(plain(), algo="heuristic")
    x = torch.from_dlpack(case.a)
    negated = torch.complex(x, x).conj().imag
    assert negated.is_neg()
    assert_close(conv(negated, case.b), -case.expected, "float32")
    with pytest.raises(ValueError, match="out is a lazily negated view"):
        conv(case.a, case.b, out=torch.from_dlpack(case.old)._neg_view())


def test_a_jax_array_is_read_and_never_written():
    if not find_spec("jax"):
        pytest.skip("needs jax")
    said = in_new_process("""
        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
        import jax.numpy as jnp
        from cudnn_select.interop import cupy_cudnn
        x, w, out = jnp.ones((1, 1, 4)), jnp.ones((1, 1, 2)), jnp.zeros((1, 1, 3))
        conv = Conv1d(algo="heuristic")
        run = conv.prepare("forward", x.shape, w.shape, "float32")
        for call in (
            lambda: conv(x, w, out=out),
            lambda: run.launch(x, w, out, workspace=cupy().empty(run.workspace, "uint8")),
            lambda: cupy_cudnn.convolution_forward(
                x, w, None, out, 0, 1, 1, 1, auto_tune=False, tensor_core="never"
            ),
        ):
            try:
                call()
            except ValueError as error:
                print("read-only" in str(error))
        print(conv(x, w).sum(), out.sum())
    """)
    assert said.split() == ["True"] * 3 + ["6.0", "0.0"]


def test_a_host_supplies_the_stream_and_all_memory(cp):
    case, pool, stream = Case(plain(dtype="float16")), cp.cuda.MemoryPool(), cp.cuda.Stream()
    used, streams = cp.get_default_memory_pool().used_bytes(), set()

    def allocator(size):
        streams.add(cp.cuda.get_current_stream().ptr)
        return cp.ndarray(size, "uint8", pool.malloc(size))

    with hosted(stream=stream.ptr, allocator=allocator):
        result = case.run(layer_for(case.p, cache=Cache(None), time_budget=0.05))
        assert cp.get_default_memory_pool().used_bytes() <= used
    assert_close(result, case.expected, "float16")
    assert streams == {stream.ptr}


@pytest.mark.parametrize(("d_layout", "w_layout"), list(itertools.product((0, 1), repeat=2)))
@pytest.mark.parametrize("pass_", PASSES)
@pytest.mark.parametrize("bias", [False, True])
def test_the_calls_of_cupy_13(cp, pass_, d_layout, w_layout, bias):
    p = plain(pass_, stride=2, bias=bias and pass_ != "backward_filter")
    a, b, biases, old = host = random_operands(p)

    def laid_out(array, layout):
        return np.ascontiguousarray(np.moveaxis(array, 1, -1) if layout else array)

    layouts = (d_layout, d_layout, w_layout) if p.written == "w" else (d_layout, w_layout, d_layout)
    a, b, out = (cp.asarray(laid_out(*pair)) for pair in zip((a, b, old), layouts, strict=True))
    biases = cp.asarray(biases) if flags(p).bias else None
    arrays = {"y": (a, b, biases, out), "x": (b, a, biases, out), "w": (a, b, out)}[p.written]
    options = {
        "auto_tune": False,
        "tensor_core": "auto",
        "d_layout": d_layout,
        "w_layout": w_layout,
    }
    options |= {} if pass_ == "forward" else {"deterministic": True}
    function = getattr(cupy_cudnn, f"convolution_{pass_}")
    assert function(*arrays, (1, 1), (2, 2), None, 1, **options) is None
    assert_close(out, laid_out(blended(p, *host, 1, 0), layouts[2]), "float32")


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("real", ["float32", "float64"])
def test_unmodified_sigpy_matches_its_cpu_results(rank, real):
    if not find_spec("sigpy"):
        pytest.skip("needs sigpy")
    said = in_new_process(f"""
        import itertools
        from cudnn_select.interop import cupy_cudnn
        cupy_cudnn.install()
        import cupy, sigpy
        assert sigpy.config.cudnn_enabled
        rank, random, count = {rank}, np.random.default_rng(0), 0
        types = np.dtype({real!r}), np.result_type({real!r}, 1j)
        for dtype, mode, strides in itertools.product(types, ("full", "valid"), (None, [2] * rank)):
            def make(*shape):
                values = random.normal(size=shape) + 1j * random.normal(size=shape)
                return (values if dtype.kind == "c" else values.real).astype(dtype)
            data, filt = make(2, 3, *(7, 6, 5)[:rank]), make(4, 3, *(3, 2, 2)[:rank])
            options = dict(mode=mode, strides=strides, multi_channel=True)
            output = make(*sigpy.convolve(data, filt, **options).shape)
            for function, a, b, *shape in (
                (sigpy.convolve, data, filt),
                (sigpy.convolve_data_adjoint, output, filt, data.shape),
                (sigpy.convolve_filter_adjoint, output, data, filt.shape),
            ):
                cpu = function(a, b, *shape, **options)
                gpu = function(cupy.asarray(a), cupy.asarray(b), *shape, **options).get()
                error = np.linalg.norm(gpu - cpu) / np.linalg.norm(cpu)
                assert error < 200 * np.finfo(dtype).eps, (function, dtype, options, error)
                count += 1
        print(count)
    """)
    assert said == "24"


@pytest.mark.parametrize(
    "path", sorted((Path(__file__).parents[2] / "examples").glob("*.py")), ids=lambda p: p.stem
)
def test_an_example_runs_and_its_own_assertions_hold(path, capsys):
    if "torch" in path.stem:
        pytest.importorskip("torch")
    runpy.run_path(str(path))
    assert capsys.readouterr().out
