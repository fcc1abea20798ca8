"""Layer list to nn.Module; preprocessing; the predictor."""
