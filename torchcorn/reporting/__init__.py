"""The HTML report and TensorBoard events: views of a run."""
