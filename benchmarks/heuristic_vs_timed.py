"""cuDNN's heuristic beside timed selection: `cudnn-select compare`, on ResNet-50 by default.

python benchmarks/heuristic_vs_timed.py irregular --dtype float16 --layout NHWC
"""

import sys

from cudnn_select.cli import main

if __name__ == "__main__":
    main(["compare", *(sys.argv[1:] or ["resnet50"])])
