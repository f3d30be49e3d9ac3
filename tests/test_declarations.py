"""Our declarations, compiled against NVIDIA's headers: every enum value, layout and signature."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

from cudnn_select.lowlevel import (
    backend_enums,
    cublas,
    cufft,
    driver,
    enums,
    library_path,
    tensor_maps,
    version,
)
from cudnn_select.lowlevel.library import cudnn, ffi, locate

FOLDER = Path(enums.__file__).with_name("declarations")
C_NAMES = {
    enums.DataType: "CUDNN_DATA_{}",
    enums.TensorFormat: "CUDNN_TENSOR_{}",
    enums.MathType: "CUDNN_{}",
    enums.ConvolutionMode: "CUDNN_{}",
    enums.ForwardAlgorithm: "CUDNN_CONVOLUTION_FWD_ALGO_{}",
    enums.BackwardDataAlgorithm: "CUDNN_CONVOLUTION_BWD_DATA_ALGO_{}",
    enums.BackwardFilterAlgorithm: "CUDNN_CONVOLUTION_BWD_FILTER_ALGO_{}",
    enums.HeuristicMode: "CUDNN_HEUR_MODE_{}",
    enums.NumericalNote: "CUDNN_NUMERICAL_NOTE_{}",
    enums.BehaviorNote: "CUDNN_BEHAVIOR_NOTE_{}",
    enums.KnobType: "CUDNN_KNOB_TYPE_{}",
    backend_enums.Kind: "CUDNN_BACKEND_{}_DESCRIPTOR",
    backend_enums.Type: "CUDNN_TYPE_{}",
    backend_enums.Pointwise: "CUDNN_POINTWISE_{}",
    backend_enums.Attr: "CUDNN_ATTR_{}",
}


def declarations(name):
    return re.sub(r"/\*.*?\*/", "", (FOLDER / name).read_text(), flags=re.S)


def complaints(code):
    """What the compiler says of `code` after the real headers; nothing if it agrees."""
    folders = [path.parents[1] / "include" for path in (library_path(), locate("cublas"))]
    if not shutil.which("gcc") or not (folders[0] / "cudnn.h").exists():
        pytest.skip("needs gcc and cuDNN's headers")
    # CUDA 12's wheels have a folder each.
    folders += sorted(library_path().parents[2].glob("*/include"), reverse=True)
    headers = "".join(
        f"#include <{name}.h>\n" for name in ("stddef", "cudnn", "cublas_v2", "cufftXt", "cuda")
    )
    # The driver keeps the earlier forms of its calls, but the header hides them behind a macro.
    cuda = next(folder / "cuda.h" for folder in folders if (folder / "cuda.h").exists())
    headers += "".join(
        re.findall(r"CUresult CUDAAPI cuStreamGetCaptureInfo_v2\(.*;\n", cuda.read_text())
    )
    command = ["gcc", "-fsyntax-only", "-w", *(f"-I{folder}" for folder in folders), "-xc", "-"]
    return subprocess.run(command, input=headers + code, text=True, capture_output=True).stderr


def equalities(pairs):
    return "".join(f'_Static_assert({name} == {value}, "{name}");\n' for name, value in pairs)


def test_enum_values():
    defined = {v for m in (enums, backend_enums) for v in vars(m).values() if isinstance(v, type)}
    assert {kind for kind in defined if getattr(kind, "__members__", None)} == set(C_NAMES)
    pairs = [
        (pattern.format(member.name).replace("ALGO_ALGO", "ALGO"), member.value)
        for kind, pattern in C_NAMES.items()
        for member in kind
    ]
    if version() < 91900:  # earlier releases have fewer knobs and notes
        known = "".join(map(Path.read_text, library_path().parents[1].glob("include/*.h")))
        pairs = [
            pair
            for pair in pairs
            if not re.search("_KNOB_TYPE_|_NOTE_", pair[0]) or pair[0] in known
        ]
    for module in (cublas, cufft, driver, tensor_maps):
        pairs += module.CONSTANTS.items()
    assert not complaints(equalities(pairs))


def test_struct_layouts():
    pairs = []
    for name in re.findall(r"\} (\w+);", declarations("cudnn.h") + declarations("driver.h")):
        pairs.append((f"sizeof({name})", ffi.sizeof(name)))
        for field, layout in ffi.typeof(name).fields:
            pairs.append((f"offsetof({name}, {field})", layout.offset))
            pairs.append((f"sizeof((({name} *)0)->{field})", ffi.sizeof(layout.type)))
    assert len(pairs) == 3 * 15 + 25
    assert not complaints(equalities(pairs))


@pytest.mark.parametrize("name", sorted(path.name for path in FOLDER.glob("*.h")))
def test_signatures(name):
    text = re.sub(r"typedef struct \{.*?\} \w+;", "", declarations(name), flags=re.S)
    sizes = [(f"sizeof({enum})", 4) for enum in re.findall(r"typedef int (\w+);", text)]
    # Taking each address first proves that the header declares it; C then rejects any mismatch.
    uses = "".join(f"void *use_{f} = {f};\n" for f in re.findall(r"\b(cu\w+)\(", text))
    assert not complaints(equalities(sizes) + uses + re.sub(r"typedef int \w+;", "", text))


def test_the_comparison_can_fail():
    assert "conflicting types" in complaints("cudnnStatus_t cudnnDestroy(int);")
    assert "CUDNN_DATA_HALF" in complaints(equalities([("CUDNN_DATA_HALF", 3)]))


def test_the_library_exports_every_function():
    names = re.findall(r"\b(cudnn\w+)\(", declarations("cudnn.h"))
    assert len(names) > 40
    assert all(getattr(cudnn(), name) for name in names)
