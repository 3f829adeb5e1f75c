"""Read, load and save backbones. All that differs between their architectures is handled here."""
