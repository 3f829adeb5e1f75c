"""Errors, logging, files, devices, processes, the hub, seeds and plug-in lookup."""
