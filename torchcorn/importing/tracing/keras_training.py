"""How a Keras model was compiled, as a recipe's settings. What is not exactly one of ours is listed instead."""

from typing import Any

from torchcorn.errors import some_of
from torchcorn.importing.lowering.flows import FILTERS
from torchcorn.importing.lowering.values import tidy
from torchcorn.importing.tracing.graph_layers import FoundNetwork
from torchcorn.importing.tracing.graph_training import FoundTraining
from torchcorn.tf_files.stored_model import StoredModel

# The recipe's name and Keras's default for each of Keras's settings.
_EPSILON, _MOMENTUM = {"epsilon": ("epsilon", 1e-7)}, {"momentum": ("momentum", 0.0)}
_MOMENTS = {"beta_1": ("beta1", 0.9), "beta_2": ("beta2", 0.999)} | _EPSILON
_OPTIMIZERS: dict[str, dict[str, tuple[str, Any]]] = {
    "adam": _MOMENTS,
    "adamw": _MOMENTS | {"weight_decay": ("weight_decay", 0.004)},
    "sgd": _MOMENTUM | {"nesterov": ("nesterov", False)},
    "rmsprop": {"rho": ("decay", 0.9), "centered": ("centered", False)} | _MOMENTUM | _EPSILON,
}
_NO_ARITHMETIC = ("name", "learning_rate", "lr", "ema_momentum", "jit_compile", "is_legacy_optimizer", "dtype", "fn")
_ERRORS = {"mse": "squared", "meansquarederror": "squared", "mae": "absolute", "meanabsoluteerror": "absolute"}
_RELATIVE_ERRORS = ("mape", "meanabsolutepercentageerror", "msle", "meansquaredlogarithmicerror")
_OTHER_DISTANCES = ("huber", "huberloss", "logcosh", *_RELATIVE_ERRORS)
_CROSS_ENTROPIES = ("categoricalcrossentropy", "sparsecategoricalcrossentropy")
_REDUCTIONS = {"auto": "mean", "sum_over_batch_size": "mean", "mean": "mean", "sum": "sum"}


def keras_gives_values(model: StoredModel) -> bool:
    """Whether it was compiled with a loss that measures the distance between numbers."""
    stated = (model.compiled or {}).get("loss")
    losses = list(stated.values()) if isinstance(stated, dict) and "class_name" not in stated else stated
    kinds = [_described(loss)[0] for loss in (losses if isinstance(losses, list) else [losses])]
    return bool(kinds) and all(kind in _ERRORS or kind in _OTHER_DISTANCES for kind in kinds)


def keras_training(model: StoredModel, network: FoundNetwork, is_regression: bool) -> FoundTraining:
    found = FoundTraining()
    if model.frozen:
        variables = (node for node in network.probe.graph.nodes if node.is_variable)
        found.trained = {node for node in variables if node.name not in model.frozen}
    _read_penalties(network, found)
    if not model.compiled:
        found.gaps.append("the loss, the optimizer and the learning rate: the model was saved without them")
        return found
    _read_loss(model.compiled.get("loss") if len(model.outputs) == 1 else None, model, is_regression, found)
    found.gaps += ["the loss weights"] * bool(model.compiled.get("loss_weights"))
    _read_optimizer(model.compiled.get("optimizer_config") or model.compiled.get("optimizer"), found)
    found.gaps.append("the optimizer's state and its step, and all that `fit` was given, such as callbacks")
    return found


def _read_loss(stored: Any, model: StoredModel, is_regression: bool, found: FoundTraining) -> None:
    kind, config = _described(stored[0] if isinstance(stored, list) and len(stored) == 1 else stored)
    reduction, smoothing = _REDUCTIONS.get(str(config.pop("reduction", "auto"))), config.pop("label_smoothing", 0)
    has_softmax = [wire.node.op for wire in model.outputs] == ["Softmax"]
    is_plain = reduction is not None and config.pop("axis", -1) == -1
    if kind in _CROSS_ENTROPIES and not is_regression and is_plain and _is_between(smoothing, 0, 1):
        if bool(config.pop("from_logits", False)) != has_softmax and not _others(config):
            found.sections["loss"] = {"reduction": reduction, "label_smoothing": smoothing}
    elif kind in _ERRORS and is_regression and is_plain and not _others(config):
        found.sections["loss"] = {"reduction": reduction, "error": _ERRORS[kind]}
    if "loss" not in found.sections:
        ours = "squared error" if is_regression else "softmax cross-entropy"
        found.gaps.append(f"the loss: Keras's {kind or 'losses'}, on this output, is not exactly the {ours} used here")


def _read_optimizer(stored: Any, found: FoundTraining) -> None:
    kind, config = _described(stored)
    rate = config.get("learning_rate", config.get("lr", 0.01 if kind == "sgd" else 0.001))
    settings = {ours: config.pop(key, default) for key, (ours, default) in _OPTIMIZERS.get(kind, {}).items()}
    if not settings or not all(isinstance(value, bool) or _is_between(value, 0, 1) for value in settings.values()):
        found.gaps.append(
            f"the optimizer: Keras's {kind or 'own'} cannot be carried over, so training starts a new Adam"
        )
        return
    settings = {key: value if isinstance(value, bool) else tidy(value) for key, value in settings.items()}
    settings |= {"nesterov": False} if kind == "sgd" and not settings["momentum"] else {}
    found.sections["optimizer"] = {"type": kind} | settings
    found.gaps += [f"the optimizer's {some_of(others)}" for others in [_others(config)] if others]
    if kind == "rmsprop":
        found.gaps.append(
            "where RMSProp's mean square starts and where its epsilon goes, which are TensorFlow 1's here"
        )
    if isinstance(rate, dict):
        rate = _read_schedule(rate, found)
    if _is_between(rate, 0, 1e30) and rate:
        found.sections["optimizer"]["learning_rate"] = tidy(rate)


def _read_schedule(stored: dict[str, Any], found: FoundTraining) -> Any:
    """Returns the first rate."""
    kind, config = _described(stored)
    factor, steps = config.get("decay_rate"), config.get("decay_steps")
    # Keras's momentum holds earlier rates, and ours does not.
    is_exact = kind == "exponentialdecay" and not found.sections["optimizer"].get("momentum")
    if is_exact and factor and steps and _is_between(factor, 0, 1) and _is_between(steps, 1, 1e12):
        stairs = {"decay": tidy(factor), "decay_every": steps}
        found.sections["schedule"] = stairs if config.get("staircase") else {"decay": tidy(factor) ** (1 / steps)}
    else:
        found.gaps.append(f"the learning rate's schedule, Keras's {kind}")
    return config.get("initial_learning_rate")


def _read_penalties(network: FoundNetwork, found: FoundTraining) -> None:
    left: dict[str, list[str]] = {"regularizer": [], "constraint": []}
    for made in network.layers:
        for part, weight in made.weights.items():
            stated = {key: weight.source.attributes[key] for key in left if key in weight.source.attributes}
            kind, config = _described(stated.get("regularizer"))
            rate = config.get("l2", -1)
            is_l2 = kind in ("l2", "l1l2") and not config.get("l1") and _is_between(rate, 0, 1e9)
            if is_l2 and made.kind in FILTERS and part == "weight":
                found.l2[weight.source] = 2 * tidy(rate)  # Ours is rate * sum(w ** 2) / 2, and Keras's has no half.
                del stated["regularizer"]
            for key in stated:
                left[key].append(weight.source.name)
    found.gaps += [f"the {key} of {some_of(names)}" for key, names in left.items() if names]


def _described(stored: Any) -> tuple[str, dict[str, Any]]:
    """The kind, in lower case with no underscores, and a copy of the settings. Keras may give a name alone."""
    kind, config = (stored.get("class_name"), stored.get("config")) if isinstance(stored, dict) else (stored, None)
    kind = config if kind == "function" else kind
    name = kind.removeprefix("Custom>").replace("_", "").lower()[:60] if isinstance(kind, str) else ""
    return name, dict(config) if isinstance(config, dict) else {}


def _others(config: dict[str, Any]) -> list[str]:
    """The settings that are left and switched on. An ignored class may be number 0."""
    is_on = {key: value is not None if key == "ignore_class" else bool(value) for key, value in config.items()}
    return [key for key in config if is_on[key] and key not in _NO_ARITHMETIC]


def _is_between(value: Any, least: float, beyond: float) -> bool:
    return type(value) in (int, float) and least <= value < beyond
