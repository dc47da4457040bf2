"""What a run is going to take, stated before it starts."""

from math import ceil, prod

from snugfit.runner import Runner
from snugfit.slides.slide import Slide
from snugfit.slides.study.cohorts.cohort import Bag, Cohort, mixed_patients
from snugfit.slides.study.models.classifier import Classifier
from snugfit.slides.study.settings import RunSettings
from snugfit.slides.study.training.study import Study
from snugfit.units import format_bytes

_FORWARD_SHARE = 1 / 3  # of a training step


def describe_cohort(study: Study) -> str:
    cohort, (train, valid) = study.cohort, map(len, study.splits[0])
    sets = f"{train} to train, {valid} to validate, {len(study.tested)} to test"
    folds = f", in the first of {len(study.splits)} folds" * (len(study.splits) > 1)
    lines = [f"slides: {sets}{folds}", *study.task.describe(study.truth), *study.notes]
    lines += mixed_patients(cohort, study.truth, study.task.columns)
    if study.sites:
        names = (sorted({study.sites[at] for at in split.valid}) for split in study.splits)
        lines.append(f"sites that validate: {' | '.join(map(', '.join, names))}")
    return "\n".join([*lines, describe_input(cohort)])


def describe_input(cohort: Cohort) -> str:
    if kind := cohort.kind:
        patches = sum(file.patches for file in cohort.features if file)
        made = f"from {kind.encoder or 'an unnamed encoder'}, at {kind.scale}"
        return f"features: {patches:,} patches of {kind.width} numbers, {made}"
    slides = list(filter(None, cohort.slides))
    scale = f"{cohort.mpp:.3g} microns per pixel" if cohort.mpp else ""
    if unscaled := sum(slide.mpp is None for slide in slides):
        scale += f"{'; ' * bool(scale)}{unscaled} slides state none, and are read at level 0"
    headers = (slide.header for slide in slides)
    if corrected := sum(bool(it.mpp and it.stated_mpp not in (None, it.mpp[0])) for it in headers):
        scale += f"; that of {corrected} files is overridden"
    return f"scale: {scale}" + f"\nchannels: {', '.join(cohort.channels)}" * bool(cohort.channels)


def describe_estimates(
    runner: Runner, model: Classifier, study: Study, settings: RunSettings, ranks: int = 1
) -> str:
    """Raises `BudgetError` if the largest bag does not fit. Features take seconds, and are only
    checked."""
    cohort, rounds = study.cohort, ceil(settings.accumulate / ranks)
    pairs = zip(cohort.slides, cohort.features, strict=True)
    sizes = [file.patches if file else prod(slide.shape) if slide else 0 for slide, file in pairs]

    def size(bag: Bag) -> int:
        return sum(sizes[at] for at in bag)

    trained = sorted({at for split in study.splits for at in split.train})
    largest = max(cohort.bags(trained, settings.bag == "patient"), key=size)
    sources = list(map(cohort.source, largest))
    if not (slides := [it for it in sources if isinstance(it, Slide)]):
        runner.plan(model.inputs(*sources), accumulate=rounds)
        return ""
    if "rotate" in settings.augment:
        slides = [it.on_canvas(*[int(sum(it.view.size) / 2**0.5) + 1] * 2) for it in slides]
    plan, budget = runner.plan(model.inputs(*slides), accumulate=rounds), runner.limits["budget"]
    train, valid = (
        settings.epochs * sum(size(split[part]) for split in study.splits) for part in (0, 1)
    )
    inferred = _FORWARD_SHARE * (valid + sum(sizes))
    steps = (train + inferred) / size(largest)
    in_a_row = (train * rounds / settings.accumulate + inferred / ranks) / size(largest)
    shared, row = f" on {ranks} ranks" if ranks > 1 else "", cohort.rows[largest[0]]
    which = f"slide: {row.slide!r}, {slides[0].shape[3]:,} x {slides[0].shape[2]:,} pixels"
    if len(slides) > 1:
        pixels = size(largest) // slides[0].shape[1]
        which = f"bag: patient {row.patient!r}, {len(slides)} slides of {pixels:,} pixels in all"
    return (
        f"largest {which}, in up to {plan.tiles:,} tiles\n"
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
