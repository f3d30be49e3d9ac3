import shlex
from dataclasses import replace

import pytest
from command import run
from reference import flags

from cudnn_select.cli.options import WorkloadFlags
from cudnn_select.errors import ArgumentError, CudnnSelectWarning
from cudnn_select.workloads import load, record, table
from cudnn_select.workloads.fields import as_flags, parse_layer

CLEAN = """name,n,c,size,k,kernel,stride,padding,passes
stem,8,3,224x224,64,7x7,2,3,forward+backward_filter
caf\u00e9,8,64,56x56,64,3x3,1,1:2x1,all
"""


def read(tmp_path, content):
    path = tmp_path / "net.csv"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return load.read(str(path))


def test_a_clean_file(tmp_path):
    stem, second = read(tmp_path, CLEAN)
    assert (stem.x_shape, stem.w_shape, stem.stride) == ((8, 3, 224, 224), (64, 3, 7, 7), (2, 2))
    assert stem.passes == ("forward", "backward_filter")
    assert (second.name, second.padding) == ("caf\u00e9", ((1, 2), (1, 1)))


@pytest.mark.parametrize(
    "variant",
    [
        *(CLEAN.replace(",", separator) for separator in (";", "\t", "|", " , ")),
        *(
            CLEAN.encode(name)
            for name in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252")
        ),
        *(CLEAN.replace("\n", end) for end in ("\r\n", "\r", "\n\n", ",,\n", "\n,,,\n")),
        *(
            CLEAN.replace("7x7", kernel)
            for kernel in ("7X7", "7\u00d77", " 7 x 7 ", "7", '"7x7"', "7.0")
        ),
        'My "network, v2\n\n' + CLEAN,
        CLEAN.replace("stem,", "stem\0,"),
        "sep=;\n" + CLEAN.replace(",", ";"),
        CLEAN.replace("name,n,c,size", "Name, N,C ,SIZE").replace(
            "backward_filter", "Backward Filter"
        ),
        "\n".join(",".join(reversed(line.split(","))) for line in CLEAN.splitlines()),
    ],
    ids=lambda _: "",
)
def test_the_ways_that_people_save_it(tmp_path, variant):
    assert read(tmp_path, variant) == read(tmp_path, CLEAN)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-be", "utf-32", "cp1252"])
@pytest.mark.parametrize("name", ["a\u00d7b", "\u00c4\u00d6\u00df", "\u201cq\u201d"])
def test_names_that_are_unlike_prose_keep_their_letters(tmp_path, name, encoding):
    text = "name,n,c,size,k,kernel\n" + f"{name},1,3,8x8,4,3\n" * 30
    assert {layer.name for layer in read(tmp_path, text.encode(encoding))} == {name}


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("stride", "strides", "line 1, column 7: 'strides' is unknown; did you mean 'stride'"),
        (",n,", ",Batch size,", "column 2: 'batch_size' is unknown; did you mean 'n'"),
        ("padding", "pad_h", "did you mean 'padding'"),
        ("8,64", "8,1.02E+03", "may have been rounded"),
        ("8,64", "8,6.45E+01", "not a whole number"),
        ("stride", "kernel", "line 1, column 7: 'kernel' is there twice"),
        (",k,", ",,", "lacks the column 'k'"),
        ("56x56", "56x", r"line 3, column 4 \(size\)"),
        ("8,64", "8,1.024", r"line 3, column 3 \(c\): '1.024' is not a whole number"),
        ("8,64", "8,", r"line 3, column 3 \(c\): it needs a value"),
        ("3x3", "3x3x3", "3 axes, but size has 2"),
        (",all", ",all,7", "line 3, column 10: '7' has no heading"),
        (",1:2x1,all", "", r"column 8 \(padding\): the row ends before it"),
        (CLEAN, "", "has no header"),
        (CLEAN, "PK\x03\x04", "save it as CSV"),
    ],
    ids=lambda value: value[:10],
)
def test_an_error_gives_the_file_line_column_and_cause(tmp_path, old, new, message):
    with pytest.raises(ArgumentError, match=f"net.csv.*{message}"):
        read(tmp_path, CLEAN.replace(old, new))


@pytest.mark.parametrize("heading", ["remarks", "Notes", "comment", "source of layer", "FLOPs"])
def test_a_column_of_remarks_is_skipped_with_a_warning(tmp_path, heading):
    head, first, second = CLEAN.splitlines()
    with pytest.warns(CudnnSelectWarning, match="column 10: .* is unknown, and is skipped"):
        layers = read(tmp_path, f'{head},{heading}\n{first},"slow, it seems"\n{second}\n')
    assert layers == read(tmp_path, CLEAN)


def test_numbers_and_empty_rows_as_a_spreadsheet_saves_them(tmp_path):
    saved = CLEAN.replace(",64,", ",6.4E+01,") + ",,,,,,,,\r\n" * (table.MOST_ROWS + 9)
    assert read(tmp_path, saved) == read(tmp_path, CLEAN)


def test_the_limits(tmp_path):
    with pytest.raises(ArgumentError, match="more than 100000 rows"):
        read(tmp_path, "c,size,k,kernel\n" + "1,1,1,1\n" * (table.MOST_ROWS + 1))
    with pytest.raises(ArgumentError, match="larger than 16 MiB"):
        read(tmp_path, b" " * (table.LARGEST_FILE + 1))


def test_equal_layers_are_merged_pass_by_pass(tmp_path):
    rows = (
        "name,c,size,k,kernel,count,passes\na,1,9,1,3,2,all\nb,1,9,1,3,1,forward\nc,2,9,1,3,1,all"
    )
    found = [
        (layer.name, layer.count, len(layer.passes)) for layer in load.settled(read(tmp_path, rows))
    ]
    assert found == [("a", 3, 1), ("a", 2, 2), ("c", 1, 3)]


def test_the_built_in_workloads():
    assert {name: len(load.settled(load.read(name))) for name in load.BUILT_IN} == {
        "depthwise": 9,
        "filters": 19,
        "dense": 10,
        "wide": 7,
        "irregular": 18,
        "resnet50": 23,
    }
    assert sum(layer.count for layer in load.read("resnet50")) == 53


UNUSUAL = parse_layer(
    {
        "n": "2",
        "c": "4",
        "size": "5x6",
        "k": "6",
        "kernel": "3x2",
        "stride": "2",
        "padding": "1:0x2",
    }
    | {"groups": "2", "transposed": "yes", "output_padding": "1x0", "mode": "convolution"}
    | {"bias": "1", "alpha": "-0.5", "beta": "1", "dtype": "bf16", "passes": "forward"}
    | {"layout": "NHWC", "memory_order": "NCHW", "allow_tf32": "true"}
)


def test_a_recording_reads_back_and_never_spoils_another_file(tmp_path):
    path = tmp_path / "net.csv"
    for _ in range(2):
        record.append(str(path), UNUSUAL)
    assert load.settled(load.read(str(path))) == [replace(UNUSUAL, count=2)]
    path.write_text(CLEAN)
    with pytest.warns(CudnnSelectWarning, match="not a recording"):
        record.append(str(path), UNUSUAL)
    assert path.read_text() == CLEAN


def test_the_flags_in_an_error_state_the_same_layer(monkeypatch):
    seen, jobs = [], WorkloadFlags.jobs
    monkeypatch.setattr(WorkloadFlags, "jobs", lambda *args: seen.extend(jobs(*args)) or seen)
    run("explain", *shlex.split(as_flags(UNUSUAL)), "--time-budget", 0)
    assert [replace(layer, passes=(pass_,)) for layer, pass_ in seen] == [UNUSUAL]


@pytest.mark.parametrize("activation", ["silu", "leaky_relu:0.1"])
def test_an_epilogue_is_stated_recorded_and_given_as_flags(tmp_path, activation):
    header = "c,size,k,kernel,dtype,bias,residual,activation,mixed"
    (layer,) = load.settled(read(tmp_path, f"{header}\n8,9x9,8,3,half,1,1,{activation},1\n"))
    p = layer.problem("forward")
    assert (flags(p).residual, flags(p).wide_bias, flags(p).activation) == (
        True,
        True,
        activation.partition(":")[0],
    )
    assert layer.problem("backward_filter").dtype_of("w") == "float32"
    assert not layer.problem("backward_data").fusion.activation.name
    record.append(path := str(tmp_path / "seen.csv"), layer)
    assert load.settled(load.read(path))[0].problem("forward") == layer.problem("forward")
    assert f"--activation={activation}" in as_flags(layer).replace("activation ", "activation=")
    with pytest.raises(ArgumentError, match="activation"):
        read(tmp_path, f"{header}\n8,9x9,8,3,half,1,1,swish,1\n")
