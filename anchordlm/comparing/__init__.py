"""The `compare` command: backbones x environments x settings x arms x seeds, on the same tasks."""
