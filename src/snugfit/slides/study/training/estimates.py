"""What a run is going to take, stated before it starts."""

from math import ceil, prod

from snugfit.runner import Runner
from snugfit.slides.study.cohorts.cohort import Cohort
from snugfit.slides.study.models.classifier import Classifier
from snugfit.slides.study.settings import RunSettings
from snugfit.units import format_bytes

_FORWARD_SHARE = 1 / 3  # of a training step


def describe_cohort(cohort: Cohort) -> str:
    labels = [row.label for row in cohort.rows]
    classes = ", ".join(f"{labels.count(name)} {name!r}" for name in cohort.classes)
    train, valid = map(len, cohort.splits[0])
    sets = f"{train} to train, {valid} to validate, {len(labels) - train - valid} to test"
    scale = f"{cohort.mpp:.3g} microns per pixel" if cohort.mpp else ""
    if unscaled := sum(slide.mpp is None for slide in cohort.slides):
        scale += f"{'; ' * bool(scale)}{unscaled} slides state none, and are read at level 0"
    headers = (slide.header for slide in cohort.slides)
    if corrected := sum(bool(it.mpp and it.stated_mpp not in (None, it.mpp[0])) for it in headers):
        scale += f"; that of {corrected} files is overridden"
    return "\n".join([f"slides: {classes}; {sets}", *cohort.notes, f"scale: {scale}"])


def describe_estimates(
    runner: Runner, model: Classifier, cohort: Cohort, settings: RunSettings, ranks: int = 1
) -> str:
    """Raises `BudgetError` if the largest slide does not fit."""
    pixels = [prod(slide.shape) for slide in cohort.slides]
    trained = {at for split in cohort.splits for at in split.train}
    largest = max(sorted(trained), key=pixels.__getitem__)
    slide = cohort.slides[largest].closed()
    if "rotate" in settings.augment:
        slide = slide.on_canvas(*[int(sum(slide.view.size) / 2**0.5) + 1] * 2)
    rounds = ceil(settings.accumulate / ranks)
    plan = runner.plan(model.inputs(slide), accumulate=rounds)
    budget = runner.limits["budget"]
    train, valid = (
        settings.epochs * sum(pixels[at] for split in cohort.splits for at in split[part])
        for part in (0, 1)
    )
    inferred = _FORWARD_SHARE * (valid + sum(pixels))
    steps = (train + inferred) / pixels[largest]
    in_a_row = (train * rounds / settings.accumulate + inferred / ranks) / pixels[largest]
    shared = f" on {ranks} ranks" if ranks > 1 else ""
    return (
        f"largest slide: {cohort.rows[largest].slide!r}, {slide.shape[3]:,} x {slide.shape[2]:,} "
        f"pixels, in up to {plan.tiles:,} tiles\n"
        f"  memory: {format_bytes(plan.planned_peak)} of "
        f"{budget if budget == 'min' else format_bytes(budget)} (plain PyTorch: an estimated "
        f"{format_bytes(plan.plain_peak)})\n"
        f"  disk: {format_bytes(plan.disk_peak)}, and {format_bytes(plan.bytes_offloaded)} written "
        "in each pass\n"
        f"  time (estimate): {_duration(plan.seconds)}\n"
        f"whole run (estimate): {_duration(plan.seconds * in_a_row)}{shared}, and "
        f"{plan.bytes_offloaded * steps / 1e12:.3f} TB written to the spill folder"
    )


def _duration(seconds: float) -> str:
    for unit, length in ("days", 86400), ("hours", 3600), ("minutes", 60):
        if seconds >= 2 * length:
            return f"{seconds / length:.1f} {unit}"
    return f"{seconds:.1f} seconds"
