"""Running on several devices and hosts."""
