"""Lanes for each kind of device."""
