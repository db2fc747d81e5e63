"""Experts on the host, a few slots on the device, and the policies that fill them."""
