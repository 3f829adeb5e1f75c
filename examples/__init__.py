"""Examples, and the templates that `anchordlm init` copies."""
