"""Expert offloading: weights stay on the host, and a cache on the device holds a few experts."""
