"""Many runs of a model: `optimize`'s search for a quicker program, and sweeps."""
