"""Is a simulated response a line, a parabola or a cubic? Bayes factors, with the noise unknown and not conjugate."""

import numpy as np
import pymc as pm

import pymc_conjugate as pmc

dose = np.linspace(-2, 2, 60)
response = np.random.default_rng(1).normal(1 + 0.8 * dose - 0.3 * dose**2, 0.6)


def polynomial(degree, width=1.0):
    with pm.Model() as model:
        coefficients = pm.Normal("coefficients", 0, width, shape=degree + 1)
        pm.Normal("response", np.vander(dose, degree + 1) @ coefficients, pm.HalfNormal("sigma", 1), observed=response)
    return model


def main():
    for degree, name in enumerate(["constant", "line", "parabola", "cubic"]):
        evidence = pmc.log_evidence(polynomial(degree), random_seed=1)
        print(f"{name:>8}: log evidence {evidence.value:8.3f} +/- {evidence.error:.3f}")

    print("\nA Bayes factor depends on the priors, even where the posterior hardly does.")
    for width in (1, 10, 100):
        factor = pmc.bayes_factor(polynomial(2, width), polynomial(1, width), random_seed=1)
        print(f"Prior sd {width:>3}: the data favour the parabola over the line {factor.ratio:,.0f} to 1")


if __name__ == "__main__":
    main()
