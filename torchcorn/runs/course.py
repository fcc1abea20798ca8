"""What a resume needs beside the tensors and the step, and when a run ends."""

from msgspec import Struct
from msgspec.structs import replace

from torchcorn.recipe.settings import Recipe
from torchcorn.runs.metrics import Row


class Course(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Checkpoint format 1 lacks it, and reads as these defaults."""

    adam_updates: int = 0
    has_transform: bool = False
    # With `train.patience`:
    best_step: int | None = None
    best_errors: tuple[float, float] | None = None
    waited: int = 0  # Evaluations since the score last improved.
    served_step: int | None = None  # The checkpoint that the run gives as its model.

    def ends_at(self, step: int, recipe: Recipe) -> bool:
        """At the recipe's last step, or out of patience."""
        patience = recipe.train.patience
        return step >= recipe.last_step or (patience is not None and self.waited >= patience)

    def after_evaluation(self, row: Row, is_regular: bool) -> "Course":
        """The best step has the highest accuracy or the lowest MAE, and among equals the lowest loss or RMSE.

        An evaluation that happens only because the run ends there may be served, but leaves no other trace. So a run
        whose steps are raised goes on as one that was never stopped.
        """
        errors = (-row["accuracy"], row["loss"]) if "accuracy" in row else (row["mae"], row["rmse"])
        if self.best_errors is None or errors < self.best_errors:
            if not is_regular:
                return replace(self, served_step=row["step"])
            improves = self.best_errors is None or errors[0] < self.best_errors[0]
            waited = 0 if improves else self.waited + 1
            return replace(self, best_step=row["step"], best_errors=errors, waited=waited, served_step=row["step"])
        return replace(self, waited=self.waited + is_regular)
