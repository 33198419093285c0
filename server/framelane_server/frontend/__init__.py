"""Turns requests into jobs for the device processes."""
