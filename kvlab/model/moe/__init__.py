"""The mixture-of-experts layer, with its experts on the device or on the host."""
