"""Ten models as people in different fields write them, on generated data."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt


def meta_analysis():
    """Medicine: trials with known standard errors and a moderator."""
    rng = np.random.default_rng(10)
    error, dose = rng.uniform(0.1, 0.5, 25), rng.uniform(10, 80, 25)
    found = rng.normal(-0.1 - 0.005 * dose, np.hypot(error, 0.15))
    expected = pm.Normal("pooled", 0, 1) + pm.Normal("per_mg", 0, 0.1) * dose
    pm.Normal("y", pm.Normal("effect", expected, pm.HalfCauchy("tau", 0.5)), error, observed=found)


def media_mix():
    """Marketing: carry-over and saturation of three channels, with a trend and seasons."""
    rng = np.random.default_rng(11)
    weeks, lags = np.arange(156), np.arange(6)
    spend = rng.gamma(1, 0.5, (161, 3)) * (rng.random((161, 3)) < 0.6)
    lagged = np.stack([spend[5 - lag : 161 - lag] for lag in lags], axis=-1)
    seasons = np.column_stack([wave(2 * np.pi * k * weeks / 52) for k in (1, 2) for wave in (np.sin, np.cos)])
    sales = 3 + np.tanh((lagged * 0.5**lags).sum(-1)) @ [0.8, 0.5, 0.3] + 0.3 * seasons[:, 0] + rng.normal(0, 0.1, 156)
    carried = (lagged * pm.Beta("decay", 2, 2, shape=3)[:, None] ** lags).sum(axis=-1)
    media = pt.tanh(pm.Gamma("saturation", 3, 2, shape=3) * carried) @ pm.HalfNormal("lift", 1, shape=3)
    base = pm.Normal("base", 2, 2) + pm.Normal("trend") * weeks / 156 + seasons @ pm.Normal("season", shape=4)
    pm.Normal("y", base + media, pm.HalfNormal("sigma"), observed=sales)


def disease_map():
    """Epidemiology: counts by district and year, against the number expected."""
    rng = np.random.default_rng(12)
    district, expected = np.repeat(np.arange(120), 5), rng.gamma(3, 3, 600)
    poverty = rng.normal(size=120)
    cases = rng.poisson(expected * np.exp(0.2 * poverty + rng.normal(0, 0.3, 120))[district])
    risk = pm.Normal("a") + pm.Normal("b") * poverty + pm.Exponential("sd", 2) * pm.Normal("z", shape=120)
    pm.Poisson("y", expected * pt.exp(risk[district]), observed=cases)


def item_response():
    """Education: a Rasch model of 300 pupils and 20 questions."""
    rng = np.random.default_rng(13)
    correct = rng.logistic(size=(300, 20)) < rng.normal(size=(300, 1)) - rng.normal(size=20)
    ability = pm.Normal("ability", 0, pm.HalfNormal("spread", 2), shape=(300, 1))
    pm.Bernoulli("y", pm.math.invlogit(ability - pm.Normal("difficulty", 0, 2, shape=20)), observed=correct)


def football():
    """Sport: attack and defence of 20 teams over a season."""
    rng = np.random.default_rng(14)
    home, away = np.nonzero(1 - np.eye(20))
    strength = rng.normal(0, 0.25, (2, 20))
    attack = pm.ZeroSumNormal("attack", pm.HalfNormal("sd_attack"), shape=20)
    defence = pm.ZeroSumNormal("defence", pm.HalfNormal("sd_defence"), shape=20)
    base, edge = pm.Normal("base"), pm.Normal("home_edge")
    for name, scorer, keeper, at_home in (("home_goals", home, away, 1), ("away_goals", away, home, 0)):
        goals = rng.poisson(np.exp(0.1 + 0.3 * at_home + strength[0, scorer] - strength[1, keeper]))
        pm.Poisson(name, pt.exp(base + edge * at_home + attack[scorer] - defence[keeper]), observed=goals)


def dose_response():
    """Pharmacology: an Emax curve with a baseline for each patient, and some visits missed."""
    rng = np.random.default_rng(15)
    patient, dose = np.repeat(np.arange(40), 6), np.tile([0.0, 5, 10, 25, 50, 100], 40)
    response = rng.normal(10, 2, 40)[patient] + 8 * dose / (15 + dose) + rng.normal(size=240)
    response[rng.choice(240, 12, replace=False)] = np.nan
    baseline = pm.Normal("baseline", pm.Normal("typical", 10, 10), pm.HalfNormal("between", 5), shape=40)
    effect = pm.Normal("emax", 0, 20) * dose / (pm.LogNormal("ed50", 3, 1) + dose)
    pm.Normal("y", baseline[patient] + effect, pm.HalfNormal("sigma", 5), observed=response)


def structural_series():
    """Economics: a drifting level, monthly seasons and a price effect."""
    rng = np.random.default_rng(16)
    month, price = np.arange(240) % 12, rng.normal(100, 5, 240)
    demand = 50 + np.cumsum(rng.normal(0, 0.5, 240)) + 3 * np.sin(month / 2) - 0.2 * price + rng.normal(size=240)
    level = pm.Normal("start", 50, 20) + pt.cumsum(pm.Normal("shock", shape=240)) * pm.HalfNormal("drift")
    mean = level + pm.ZeroSumNormal("season", 3, shape=12)[month] + pm.Normal("elasticity") * price
    pm.Normal("y", mean, pm.HalfNormal("sigma", 3), observed=demand)


def pump_failures():
    """Reliability engineering: failure rates of 60 pumps with unequal running times."""
    rng = np.random.default_rng(17)
    hours = rng.uniform(1, 120, 60)
    rate = pm.Gamma("rate", mu=pm.Exponential("mean", 1), sigma=pm.Exponential("sd", 1), shape=60)
    pm.Poisson("y", rate * hours, observed=rng.poisson(rng.gamma(0.8, 0.3, 60) * hours))


def calibration_line():
    """Astronomy: a line through points with error bars, some of which are outliers."""
    rng = np.random.default_rng(18)
    x, error = rng.uniform(0, 10, 150), rng.uniform(0.2, 0.6, 150)
    y = np.where(rng.random(150) < 0.1, rng.normal(5, 6, 150), rng.normal(1 + 0.8 * x, error))
    line = pm.Normal.dist(pm.Normal("offset", 0, 10) + pm.Normal("slope", 0, 5) * x, error)
    background = pm.Normal.dist(pm.Normal("centre", 0, 10), pm.HalfNormal("scatter", 10), shape=150)
    pm.Mixture("y", pm.Dirichlet("share", [9, 1]), [line, background], observed=y)


def occupancy():
    """Ecology: a species is at a site or not, and is seen on some of five visits if it is."""
    rng = np.random.default_rng(19)
    forest = rng.normal(size=200)
    sightings = rng.binomial(5, 0.4 * (rng.logistic(size=200) < 0.3 + forest))
    chance = pm.math.sigmoid(pm.Normal("a", 0, 2) + pm.Normal("b", 0, 2) * forest)
    present = pm.Bernoulli("present", chance, initval=np.ones(200, dtype=int))
    pm.Binomial("y", 5, present * pm.Beta("detection", 1, 1), observed=sightings)


MODELS = [
    meta_analysis,
    media_mix,
    disease_map,
    item_response,
    football,
    dose_response,
    structural_series,
    pump_failures,
    calibration_line,
    occupancy,
]
