"""What a graph says of its network and of how that is trained."""
