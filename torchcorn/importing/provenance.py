"""What `compare RUN` needs to run the original beside an import."""

import os
from typing import Any

from torchcorn.importing.lowering.flows import in_order
from torchcorn.importing.preparation import Preparation
from torchcorn.importing.recovery import Head, InputStage, Recovered
from torchcorn.importing.tracing.graph_layers import FoundNetwork
from torchcorn.runs.origin import Feed, Origin
from torchcorn.tf_files.nodes import upstream
from torchcorn.tf_files.stored_model import StoredModel


def origin_of(
    model: StoredModel,
    network: FoundNetwork,
    head: Head,
    recovered: Recovered,
    preparation: Preparation,
    names: dict[str, str],
) -> Origin:
    """`names` has the run's name for each layer of the recovered recipe."""
    heads = network.choice.heads
    fed = (network.delivery[0] if network.delivery else network.inlet.wire).node
    before = set(in_order(network.delivery[1].made)) if network.delivery else set()
    between = upstream(end.wire.node for end in heads) - upstream([fed])
    nodes = {node for node in between if network.probe.graph.find(node.name)}
    named = {made: names[name] for made, name in recovered.names.items() if name in names and made not in before}
    return Origin(
        path=os.fsencode(model.path),
        form=model.form,
        step=0,
        feed=_feed(network, recovered, preparation, names),
        outputs=tuple(str(end.wire) for end in heads),
        ending="softmax" if network.had_softmax else head.ending,
        layers={
            name: (str(made.tensor[0]), made.tensor[1])
            for made, name in named.items()
            if made.tensor and made.tensor[0].node in nodes
        },
        feeds={str(wire): value for wire, value in network.switches.items() if wire.node in nodes},
        bypass={str(made.bypass[0]): str(made.bypass[1]) for made in recovered.names if made.bypass},
        batch_statistics=tuple(name for made, name in named.items() if made.statistics),
    )


def _feed(network: FoundNetwork, recovered: Recovered, preparation: Preparation, names: dict[str, str]) -> Feed:
    inlet = network.inlet
    wire, flow = network.delivery or (inlet.wire, inlet.flow())
    first = flow.view is not None
    fields: dict[str, Any] = {"tensor": str(wire), "shape": flow.shape, "channels_first": first}
    fields["batch_size"] = None if flow.images and flow.images.is_open else flow.count
    if flow.made in recovered.names:
        return Feed(**fields, layer=names.get(recovered.names[flow.made]))
    stage: InputStage = recovered.stages.get(flow.made) or next(iter(recovered.stages.values()))
    low, high = stage.range
    factor, offset = preparation.by_channel() or (((high - low) / 255,), (low,))
    return Feed(
        **fields,
        crop=stage.crop,
        border=preparation.border(inlet.image),
        is_bgr=preparation.channel_order == "bgr",
        factor=factor,
        offset=offset,
        standardise=stage.standardise,
    )
