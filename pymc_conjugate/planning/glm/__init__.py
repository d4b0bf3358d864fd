"""What the laplace route is planned from: the rows of a GLM, and the Gaussians that stand in for them."""
