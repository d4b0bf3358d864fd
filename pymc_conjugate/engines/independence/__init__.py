"""The independence sampler for a few unknowns: their density, its modes, a proposal that covers them, and chains."""
