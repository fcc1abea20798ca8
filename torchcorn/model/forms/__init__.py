"""The torch form of each kind of layer, a file for each family.

A form is a module's class with its arguments, so it can be built or written out as source. Stock modules serve where
they do TensorFlow's arithmetic. Ours must script and trace, and name nothing outside torch, as their source is copied.
"""

from functools import partial
from typing import Any

from torchcorn.model.forms import backbone, geometry, joins, norms, pointwise, windows
from torchcorn.recipe.shapes import Placed


def torch_form(placed: Placed) -> partial[Any]:
    forms = (family.form(placed) for family in (windows, norms, pointwise, joins, geometry, backbone))
    return next(filter(None, forms))
