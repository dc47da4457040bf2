"""The thresholds that a run's validation slides have fixed."""

import csv

import numpy as np

from snugfit.errors import InputError
from snugfit.slides.study.runs.run import VERSION, StudyRun, Thresholds
from snugfit.slides.study.tasks.categories import Classes
from snugfit.tables import as_text


def fixed_thresholds(run: StudyRun) -> Thresholds:
    """Returns those that it recorded. An older run's are found from its `predictions.csv`."""
    if run.thresholds is not None:
        return run.thresholds
    target, path = run.task.targets[0], run.folder / "predictions.csv"
    if run.first_version == VERSION or not (isinstance(target, Classes) and path.exists()):
        raise InputError(f"{run.folder} is not finished. Finish it with --resume.")
    records = {as_text(it["slide"]): it for it in run.slides}
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            lines = [line for line in csv.DictReader(file) if line["split"] == "valid"]
        shares = [[float(line[f"p_{name}"]) for name in target.classes] for line in lines]
        valid = [records[line["slide"]] for line in lines]
    except (KeyError, ValueError, TypeError):
        raise InputError(
            f"{path} is not as the run wrote it. Write it again with --resume."
        ) from None
    if not valid:
        return {}
    truth = np.array([[target.classes.index(it["labels"][0])] for it in valid], float)
    patients = [it["patient"] or f"/{it['slide']}" for it in valid]
    slides = target.record(patients, truth, np.log(np.clip(shares, 1e-300, 1)))
    return {
        target.name: {"slides": slides.thresholds(), "patients": slides.per_patient().thresholds()}
    }
