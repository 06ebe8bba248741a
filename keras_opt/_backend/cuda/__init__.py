"""NVIDIA's driver and run-time compiler, which all three frameworks share."""
