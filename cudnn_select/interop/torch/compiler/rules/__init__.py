"""Rules: each matches what surrounds a convolution, and states it in a cheaper, equal way.

Most change Dynamo's graph, through `calls.py`. Autograd then derives their gradients, and both
Inductor and our search work on what they leave. `borders.py`, `concatenation.py` and
`reflections.py` work on Inductor's graph instead. The first two widen a site, and hold where that
is measured to be ours.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from torch.fx import GraphModule

from ...task import Settings
from ..records import Row, row_of_rule
from . import calls, norms, padding, taps, upsampling

#: The first that matches a node takes it.
_RULES = taps, upsampling, padding, norms

#: What they put into a graph, which PyTorch's caches must be told of.
FUNCTIONS = taps.convolution, upsampling.convolution, padding.convolution, norms.group_norm
FUNCTIONS += (calls.copied,)  # type: ignore[assignment]


def apply(module: GraphModule, settings: Settings) -> Iterator[Row]:
    """Change Dynamo's graph and those within it, and give a row for each match."""
    modules = [each for each in module.modules() if isinstance(each, GraphModule)]
    if not calls.is_open_to_rules([node for each in modules for node in each.graph.nodes]):
        return
    for each in modules:
        for node in list(each.graph.nodes):
            shape = calls.input_shape(node)
            if rule := next((rule for rule in _RULES if rule.apply(node, settings)), None):
                yield row_of_rule(node, shape, rule.NAME)
        each.recompile()


def settings_for(matches: Iterable[Row]) -> dict[str, bool]:
    """What Inductor must be set to, to make the best of them."""
    return norms.SETTINGS if any(each.remark == norms.NAME for each in matches) else {}
