"""Small networks with branches, as recipes for 12x14 RGB images."""

import tomli_w


def layer(kind, name=None, inputs=(), **settings):
    return {"type": kind, **({"name": name} if name else {}), **({"inputs": inputs} if inputs else {}), **settings}


def conv_norm(name, channels, kernel, inputs=(), kind="conv", **settings):
    sizes = {"channels": channels} if channels else {}
    parts = ("gamma", "beta", "moving_mean", "moving_variance")
    return [
        layer(kind, name, inputs, kernel=kernel, bias=False, l2=1e-3, tf_names=[f"{name}/kernel"], **sizes, **settings),
        layer("batch_norm", f"{name}_norm", decay=0.8, tf_names=[f"{name}/{part}" for part in parts]),
    ]


def dense(name, **settings):
    return layer("dense", name, tf_names=[f"{name}/kernel", f"{name}/bias"], **settings)


RESNET = [
    *conv_norm("stem", 16, 3),
    layer("relu", "start"),
    *conv_norm("a1", 16, 3),
    layer("relu"),
    *conv_norm("a2", 16, 3),
    layer("sum", inputs=["a2_norm", "start"]),
    layer("relu", "a"),
    *conv_norm("b1", 32, 3, stride=2),
    layer("relu"),
    *conv_norm("b2", 32, 3),
    *conv_norm("shortcut", 32, 1, ["a"], stride=2),
    layer("sum", inputs=["b2_norm", "shortcut_norm"]),
    layer("relu"),
    layer("global_pool"),
    dense("head"),
]

MOBILENET = [
    *conv_norm("stem", 8, 3, stride=2),
    layer("hard_swish", "start"),
    *conv_norm("expand", 24, 1),
    layer("relu6"),
    *conv_norm("depthwise", None, 3, kind="depthwise_conv"),
    layer("relu6", "wide"),
    layer("global_pool"),
    dense("squeeze", units=6, bias=0.1),
    layer("relu"),
    dense("excite", units=24),
    layer("hard_sigmoid", "gate"),
    layer("product", inputs=["wide", "gate"]),
    *conv_norm("project", 8, 1),
    layer("sum", inputs=["project_norm", "start"]),
    layer("global_pool"),
    layer("dropout", keep=0.8),
    dense("head"),
]

# Side by side on one input, so that none hides behind another.
_BRANCHES = [
    *(layer(kind) for kind in ("relu", "relu6", "selu", "silu", "mish", "sigmoid", "hard_sigmoid", "hard_swish")),
    *(layer(kind) for kind in ("tanh", "softplus", "softsign", "atan", "erf", "sin", "cos", "exp", "abs")),
    *(layer(kind) for kind in ("softmax", "log_softmax", "leaky_relu", "gelu", "l2_normalise", "standardise")),
    layer("elu", alpha=0.7),
    layer("gelu", approximate=True),
    layer("clip", low=-0.25, high=0.5),
    layer("clip", high=0.5),
    layer("power", exponent=2),
    layer("scale", factor=0.3, offset=-0.1),
    layer("scale", factor=[0.1, 0.2, -0.3, 0.4], offset=0.1),
    *(layer(kind, per=per) for kind in ("prelu", "affine") for per in ("channel", "element", "layer")),
    layer("affine", scale=False),
    layer("batch_norm", scale=False, variance="biased"),
    layer("batch_norm", centre=False, epsilon=1e-3),
    layer("layer_norm"),
    layer("layer_norm", over="all", per="element"),
    layer("layer_norm", over="pixels", scale=False),
    layer("lrn", radius=1),
    *(layer("dropout", keep=0.6, per=per) for per in ("element", "channel", "image")),
    layer("conv", channels=6, kernel=[2, 3], groups=2, dilation=[3, 2]),
    layer("depthwise_conv", kernel=3, multiplier=2, dilation=2),
    layer("max_pool", kernel=[2, 3], stride=1),
    layer("average_pool", kernel=2, stride=1),
    layer("average_pool", kernel=3, stride=1),
    layer("channel_pool"),
    layer("channel_pool", reduce="max"),
    layer("pick", channels=[3, 0, 0]),
    layer("pad", channels=[1, 2], value=0.5),
    layer("crop", channels=[1, 1]),
]

EVERY_KIND = [
    layer("conv", "stem", channels=4, kernel=3, stride=2, std=0.5),
    *(branch | {"name": f"branch{at}", "inputs": ["stem"]} for at, branch in enumerate(_BRANCHES)),
    layer("concat", inputs=[f"branch{at}" for at in range(len(_BRANCHES))]),
    layer("conv", "mixed", channels=4, kernel=1),
    layer("sigmoid"),
    layer("log"),
    layer("maximum", inputs=["log1", "mixed", "stem"]),
    layer("product", "gated", ["maximum1", "mixed"]),
    layer("concat", inputs=["gated", "stem"], axis="rows"),
    layer("pad", rows=[2, 1], columns=[0, 3], mode="reflect"),
    layer("pad", rows=[1, 0], columns=[2, 2], mode="symmetric"),
    layer("pad", rows=[0, 1]),
    layer("crop", rows=[1, 2], columns=[0, 1]),
    layer("resize", size=[9, 17]),
    layer("resize", size=[12, 11], align="origin"),
    layer("resize", size=[10, 13], method="nearest", align="corners"),
    layer("max_pool", kernel=3),
    layer("average_pool"),
    layer("transpose", order=[2, 0, 1]),
    layer("reshape", "last_image", to=[2, 4, 6]),
    layer("global_max_pool"),
    layer("global_pool", inputs=["last_image"]),
    layer("sum", inputs=["global_max_pool1", "last_image", "global_pool1"]),
    layer("flatten"),
    layer("batch_norm", variance="biased"),
    layer("dense", units=8),
    layer("batch_norm"),
    layer("layer_norm"),
    dense("head"),
]

NETWORKS = {"resnet": RESNET, "mobilenet": MOBILENET, "every_kind": EVERY_KIND}


def write_recipe(path, layers, **sections):
    basics = {"data": {"size": [12, 14]}, "input": {"range": [-1, 1]}, "model": {"layers": layers}}
    path.write_text(tomli_w.dumps(basics | sections))
    return path
