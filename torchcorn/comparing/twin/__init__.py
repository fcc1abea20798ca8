"""`compare RECIPE`: the same training here and on the recipe's TensorFlow twin."""
