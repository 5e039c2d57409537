"""The one-pass CPU kernels, and the choice between them and XLA."""
