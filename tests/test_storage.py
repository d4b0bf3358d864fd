from pathlib import Path

import numpy as np
import pymc as pm
import pytest
import xarray as xr
from helpers import build
from test_update import DATA, MODELS, assert_same, on_rows

import pymc_conjugate as pmc

VERSION_1 = Path(__file__).parent / "fixtures" / "posterior_v1.nc"
ARMS, SPEND = np.arange(40) % 2, np.linspace(1, 5, 40)


def shop(rows=0, prior=2, arms=("old", "new"), link=lambda p: p, noise=0.5):
    """The model of the version 1 file, which was saved from `pmc.solve(shop(40))`."""
    with pm.Model(coords={"arm": arms}) as model:
        arm, x = pm.Data("shown", ARMS[:rows]), pm.Data("spend", SPEND[:rows])
        pm.Bernoulli("bought", link(pm.Beta("p", prior, 3, dims="arm")[arm]), observed=np.arange(rows) % 3 == 0)
        mean = pm.Normal("base", dims="arm")[arm] + pm.Normal("slope") * x
        pm.Normal("visits per day", mean, noise, observed=np.sqrt(SPEND[:rows]))
    return model


@pytest.mark.parametrize("case", ["two latents and a constant", "groups", "normal-wishart", "mixed"])
def test_a_loaded_posterior_goes_on_updating(case, tmp_path):
    whole, names = on_rows(MODELS[case], slice(None))
    start = pmc.solve(on_rows(MODELS[case], slice(50))[0])
    start.update({name: DATA[name][50:200] for name in names}).save(tmp_path / "saved.nc")
    loaded = pmc.load(tmp_path / "saved.nc", on_rows(MODELS[case], slice(3))[0])
    loaded.update({name: DATA[name][200:] for name in names}).save(tmp_path / "saved.nc")
    assert_same(pmc.load(tmp_path / "saved.nc", whole), pmc.solve(whole))


def test_version_1_still_loads():
    assert_same(pmc.load(VERSION_1, shop()), pmc.solve(shop(40)))


def test_a_prior_and_an_improper_start(tmp_path):
    pmc.solve(shop()).save(tmp_path / "prior.nc")
    assert pmc.load(tmp_path / "prior.nc", shop(9)).marginal("p").mean() == pytest.approx([0.4, 0.4])
    pmc.solve(build(lambda: pm.Normal("y", pm.Flat("m"), observed=[1.0, 2]))).save(tmp_path / "flat.nc")
    empty = build(lambda: pm.Normal("y", pm.Flat("m"), observed=[]))
    assert pmc.load(tmp_path / "flat.nc", empty).marginal("m").mean() == pytest.approx(1.5)


def test_rows_that_do_not_reduce_must_be_the_same(tmp_path):
    def model(y):
        return build(lambda: pm.Normal("y", pm.Normal("b") * np.array([1.0, 2]), observed=y))

    pmc.solve(model([1, 2])).save(tmp_path / "saved.nc")
    assert pmc.load(tmp_path / "saved.nc", model([1, 2])).marginal("b").mean() == pytest.approx(5 / 6)
    with pytest.raises(ValueError, match="y has other parameters or other data"):
        pmc.load(tmp_path / "saved.nc", model([1, 3]))


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda: shop(prior=2.001), "p has another prior"),
        (lambda: shop(arms=("new", "old")), "p has another shape or other coords"),
        (lambda: shop(link=lambda p: 1 - p), "bought has other parameters"),
        (lambda: shop(noise=0.6), "visits per day has other parameters"),
        (lambda: build(lambda: pm.Beta("p", 1, 1)), "only one of them has base"),
    ],
)
def test_a_different_model(model, message):
    with pytest.raises(ValueError, match=f"different model: {message}"):
        pmc.load(VERSION_1, model())


def test_bad_files(tmp_path):
    path, whole, model = tmp_path / "bad.nc", VERSION_1.read_bytes(), shop()
    for length in (0, 100, len(whole) // 2, len(whole) - 1):
        path.write_bytes(whole[:length])
        with pytest.raises(ValueError, match="truncated"):
            pmc.load(path, model)
    saved = xr.load_dataset(VERSION_1, engine="h5netcdf")
    for dataset, message in [
        (saved.assign_attrs(format_version=2), "newer format version 2"),
        (saved.assign(messages_0=saved["messages_0"] + 1), "checksum"),
        (xr.Dataset({"x": 1}), "not a saved posterior"),
    ]:
        dataset.to_netcdf(path, engine="h5netcdf")
        with pytest.raises(ValueError, match=message):
            pmc.load(path, model)
    with pytest.raises(FileNotFoundError):
        pmc.load(tmp_path / "absent.nc", model)


def test_a_failed_save_keeps_the_old_file(tmp_path, monkeypatch):
    def fill_the_disk(self, path, **_):
        Path(path).write_bytes(b"half")
        raise OSError("No space left on device")

    path = tmp_path / "saved.nc"
    path.write_bytes(b"old")
    monkeypatch.setattr(xr.Dataset, "to_netcdf", fill_the_disk)
    with pytest.raises(OSError, match="No space"):
        pmc.solve(shop(4)).save(path)
    assert [(file, file.read_bytes()) for file in tmp_path.iterdir()] == [(path, b"old")]
