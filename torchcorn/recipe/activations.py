"""The kinds of layer that are a function of each value, or of each pixel's channels."""

from torchcorn.recipe.layer_rules import AnyLayer, Learned, Number, Per, Shape, shape_per


class Relu(AnyLayer, frozen=True, tag="relu"):
    pass


class Relu6(AnyLayer, frozen=True, tag="relu6"):
    pass


class Selu(AnyLayer, frozen=True, tag="selu"):
    pass


class Silu(AnyLayer, frozen=True, tag="silu"):
    """x * sigmoid(x), also called swish."""


class Mish(AnyLayer, frozen=True, tag="mish"):
    pass


class Sigmoid(AnyLayer, frozen=True, tag="sigmoid"):
    pass


class HardSigmoid(AnyLayer, frozen=True, tag="hard_sigmoid"):
    """relu6(x + 3) / 6."""


class HardSwish(AnyLayer, frozen=True, tag="hard_swish"):
    """x * relu6(x + 3) / 6."""


class Tanh(AnyLayer, frozen=True, tag="tanh"):
    pass


class Softplus(AnyLayer, frozen=True, tag="softplus"):
    pass


class Softsign(AnyLayer, frozen=True, tag="softsign"):
    pass


class Atan(AnyLayer, frozen=True, tag="atan"):
    pass


class Erf(AnyLayer, frozen=True, tag="erf"):
    pass


class Sin(AnyLayer, frozen=True, tag="sin"):
    pass


class Cos(AnyLayer, frozen=True, tag="cos"):
    pass


class Exp(AnyLayer, frozen=True, tag="exp"):
    pass


class Ln(AnyLayer, frozen=True, tag="log"):
    pass


class Abs(AnyLayer, frozen=True, tag="abs"):
    pass


class Softmax(AnyLayer, frozen=True, tag="softmax"):
    """Over the channels."""


class LogSoftmax(AnyLayer, frozen=True, tag="log_softmax"):
    pass


class LeakyRelu(AnyLayer, frozen=True, kw_only=True, tag="leaky_relu"):
    alpha: Number = 0.2


class Prelu(Learned, frozen=True, kw_only=True, tag="prelu"):
    per: Per = "channel"

    def variables(self, given: Shape, output: Shape) -> dict[str, Shape]:
        return {"weight": shape_per(self.per, given)}


class Elu(AnyLayer, frozen=True, kw_only=True, tag="elu"):
    alpha: Number = 1.0


class Gelu(AnyLayer, frozen=True, kw_only=True, tag="gelu"):
    approximate: bool = False


class Clip(AnyLayer, frozen=True, kw_only=True, tag="clip"):
    low: Number | None = None
    high: Number | None = None

    def __post_init__(self) -> None:
        if self.low is None and self.high is None:
            raise ValueError("a clip needs `low`, `high` or both")
        if self.low is not None and self.high is not None and self.low > self.high:
            raise ValueError("`low` is above `high`")


class Power(AnyLayer, frozen=True, kw_only=True, tag="power"):
    exponent: Number
