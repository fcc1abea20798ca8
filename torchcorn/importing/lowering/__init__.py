"""From a graph's operations to a recipe's layers. Each operation is carried over exactly, or stops the import."""
