"""Layer description + input shapes -> nn.Module; weights in and out."""
