"""Each kind of label: its loss beside an independent one, and a run on others' features."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy import stats
from sklearn.linear_model import Ridge
from studies import column, rows_of, run, write_as_trident, write_sheet
from torchsurv.loss.cox import neg_partial_log_likelihood

from snugfit.errors import InputError
from snugfit.slides.study.models.classifier import Classifier
from snugfit.slides.study.models.linear_probe import fit_head, penalty
from snugfit.slides.study.settings import RunSettings
from snugfit.slides.study.sheets.rows import Row
from snugfit.slides.study.tasks.task import Task


def task_of(columns, **settings):
    """Returns the task and the truth of a sheet with these columns, and what is wrong with it."""
    settings = RunSettings(label=tuple(columns), **settings)
    cells = [tuple(map(str, row)) for row in zip(*columns.values(), strict=True)]
    rows = [
        Row(at, "", row, "", "", "", others=dict(zip(columns, row, strict=True)))
        for at, row in enumerate(cells, 2)
    ]
    task = Task.of(settings, rows)
    return task, task.truth(rows, problems := []), problems


def fitted(features, columns, **settings):
    task, truth, _ = task_of(columns, **settings)
    model = Classifier(None, task, RunSettings(), features.shape[1])
    fit_head(model, torch.from_numpy(features), task.weighted(truth))
    outputs = [model(row[None], torch.ones(1, 1, 1, 1)) for row in torch.from_numpy(features[:50])]
    return model, task.predictions(torch.cat(outputs).detach().numpy())


def test_regression_is_scikit_learns_ridge():
    rng = np.random.default_rng(0)
    values = 300 + 40 * (features := rng.normal(size=(50, 5))) @ rng.normal(size=5)
    model, (found,) = fitted(features, {"size": values.round(2)}, task="regression")
    rows = (features - model.centre.numpy()) / model.spread.numpy()
    want = Ridge(50 * penalty(model, 50)).fit(rows, values).predict(rows)
    np.testing.assert_allclose(found[:, 0], want, atol=0.05)


def test_survival_finds_the_hazard_ratio_that_cox_does():
    rng = np.random.default_rng(0)
    features = rng.normal(size=(600, 1))
    death, end = (rng.exponential(np.exp(-features[:, 0]))) ** 0.8, rng.uniform(0, 3, 600)
    time, event = np.minimum(death, end).round(5), death < end
    _, (risk,) = fitted(features, {"time": time, "event": event}, task="survival")
    slopes = torch.linspace(0.7, 1.3, 31)
    given = torch.from_numpy(event), torch.from_numpy(time)
    cox = [
        neg_partial_log_likelihood(it * torch.from_numpy(features[:, 0]), *given) for it in slopes
    ]
    found = stats.linregress(features[:50, 0], risk[:, 0]).slope
    assert found == pytest.approx(float(slopes[np.argmin(cox)]), abs=0.06)


def test_grades_get_the_probabilities_of_proportional_odds():
    rng = np.random.default_rng(0)
    features, cuts = rng.normal(size=(3000, 1)), np.array([-1.5, 0, 2])
    grades = np.searchsorted(cuts, 2 * features[:, 0] + rng.logistic(size=3000))
    _, (found,) = fitted(features, {"grade": grades}, task="ordinal")
    want = np.diff(stats.logistic.cdf(cuts - 2 * features[:50]), prepend=0, append=1)
    np.testing.assert_allclose(np.exp(found), want, atol=0.04)


def test_a_missing_label_has_no_gradient_and_the_others_are_cross_entropies():
    task, truth, _ = task_of({"er": ["+", "-", "", "+"], "type": ["a", "b", "c", ""]})
    outputs = torch.randn(4, 5, dtype=torch.float64, requires_grad=True)
    (loss := task.loss(outputs, task.weighted(truth))).backward()
    assert not outputs.grad[2, :2].any()
    assert not outputs.grad[3, 2:].any()
    entropy, balance = torch.nn.functional.cross_entropy, torch.tensor([1.0, 2]).double()
    er = entropy(outputs[[0, 1, 3], :2], torch.tensor([0, 1, 0]), balance)
    torch.testing.assert_close(loss, (er + entropy(outputs[:3, 2:], torch.arange(3))) / 2)
    assert task.targets[0].classes[task.targets[0].positive] == "+"


@pytest.mark.parametrize(
    "grades", ["2|9|10", "G1|G2|G10", "stage I|Stage II|stage IV", "0|1+|2+", "low|mid|high"]
)
def test_grades_are_in_their_order_or_it_is_asked_for(grades):
    grades = grades.split("|")
    if grades[0] in ("low", "0"):
        with pytest.raises(InputError, match="--order"):
            task_of({"grade": grades}, task="ordinal")
    order = tuple(grades) if grades[0] in ("low", "0") else ()
    task, *_ = task_of({"grade": grades[::-1]}, task="ordinal", order=order)
    assert list(task.targets[0].classes) == grades


def test_events_as_registries_write_them_and_all_that_is_wrong_with_them():
    events = ["1", "No", "1:DECEASED", "alive", "2", "1", "1"]
    _, truth, problems = task_of(
        {"time": [1, 2, 3, 0, 5, -6, ""], "event": events}, task="survival"
    )
    assert truth[:4, 1].tolist() == [1, 0, 1, 0]
    for problem, cause in zip(
        problems, ["is '2'", "-6, which is negative", "no time"], strict=True
    ):
        assert cause in problem
    _, truth, _ = task_of(
        {"time": [1, 2], "censorship": [1, 0]}, task="survival", event="censorship"
    )
    assert truth[:, 1].tolist() == [0, 1]


@pytest.fixture
def cohort(tmp_path, monkeypatch):
    """CLAM's sheet and files, with no slides. The first feature tells the truth."""
    monkeypatch.chdir(tmp_path)
    rng, rows = np.random.default_rng(0), []
    for patient, value in enumerate(rng.permutation(np.linspace(-2, 2, 24))):
        labels = {"size": f"{50 + 10 * value:.1f}", "grade": f"G{int(value + 2.5) // 2 + 1}"}
        labels |= {"er": "" if patient % 5 == 0 else ["neg", "pos"][int(value > 0)]}
        labels |= {"time": f"{100 * np.exp(-value):.1f}", "event": int(patient % 4 > 0)}
        for name in f"p{patient}.a", f"p{patient}.b":
            features = rng.normal(size=(5, 3)) + np.array([5 * value, 0, 0])
            write_as_trident(f"clam/h5_files/{name}.h5", features.astype("f2"), None)
            rows.append({"case_id": patient, "slide_id": name, "site": patient % 4} | labels)
    write_sheet("labels.csv", rows)
    return rows


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "key", "output"),
    [
        ("--task regression --label size --site-column site --folds 2", "r2", "predicted_size"),
        ("--task ordinal --label grade --bag patient", "kappa", "p_G2"),
        ("--task survival", "c_index", "risk"),
        ("--label er --label grade", "auc", "p_er_pos"),
    ],
)
def test_each_task_learns_and_predicts(options, key, output, cohort):
    given = "--features", "clam", "--epochs", 1, *options.split()
    assert run("train", "labels.csv", "--output", "run", *given) == 0
    assert json.loads(Path("run/results.json").read_text())["valid"][key] > 0.6
    first, second = (row["slide"] for row in rows_of("run/predictions.csv")[:2])
    files = [f"clam/h5_files/{name}.h5" for name in (first, second)]
    for _ in range(2):  # it may replace its own output
        assert run("predict", "run", *files, "--output", "p.csv") == 0
    if "--folds" not in options:
        np.testing.assert_allclose(
            column("p.csv", output), column("run/predictions.csv", output)[:2], 1e-5
        )
    if key in ("kappa", "c_index"):
        assert run("predict", "run", *files, "--patient", "p", "--output", "p.csv") == 0
        np.testing.assert_allclose(
            column("p.csv", output), column("run/patients.csv", output)[:1], 1e-5
        )


def test_all_that_is_wrong_with_labels_and_features_is_listed_at_once(cohort, capsys):
    rng = np.random.default_rng(0)
    for row in cohort:
        write_as_trident(f"trident/{row['slide_id']}.h5", rng.normal(size=(5, 3)))
    write_as_trident("trident/p0.a.h5", rng.normal(size=(5, 3)), "conch_v1")
    write_as_trident("trident/p0.b.h5", rng.normal(size=(5, 3)), power=10)
    write_as_trident("trident/p1.a.h5", rng.normal(size=(5, 4)))
    write_as_trident("trident/p1.b.h5", np.full((5, 3), np.nan))
    Path("trident/p2.a.h5").write_text("cut short")
    Path("trident/p2.b.h5").unlink()
    Path("trident/p3.b.h5").write_bytes(Path("trident/p3.a.h5").read_bytes())
    cohort[10]["time"] = cohort[11]["time"] = -1
    cohort[12]["time"] = 77
    write_sheet("labels.csv", cohort)
    assert run(
        "train", "labels.csv", "--output", "run", "--features", "trident", "--task", "survival"
    )
    told = capsys.readouterr().err
    for cause in [
        *("another encoder: 'conch_v1', not 'uni_v1'", "another scale: 1 microns", "4 numbers"),
        *("not finite", "p2.a.h5: it is damaged", "no features of 'p2.b'", "duplicate of 'p3.a'"),
        *("row 12: its time is -1, which is negative", "patient '6' has more than one time"),
    ]:
        assert cause in told
    assert not Path("run").exists()
