"""Probes: what a frozen backbone does, and why an anchor changes it."""
