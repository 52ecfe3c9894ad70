"""Where a program runs: the `Device` interface, and the host that implements it."""
