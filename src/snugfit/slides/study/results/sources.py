"""Opens the slides that are named on a command line, or their features."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from snugfit.errors import InputError
from snugfit.slides.slide import Slide
from snugfit.slides.study.cohorts.digests import digests_of
from snugfit.slides.study.cohorts.opening import Trained
from snugfit.slides.study.cohorts.with_features import feature_file, find_features, mismatch
from snugfit.slides.study.results.predictions import Source
from snugfit.slides.study.runs.run import StudyRun
from snugfit.slides.study.settings import Reading
from snugfit.slides.study.sheets.rows import Row


@dataclass(frozen=True)
class Sources:
    run: StudyRun
    given: Reading  # the user's options
    scene: int | None
    features: Path | None

    def is_of_features(self, name: str) -> bool:
        return bool(self.features) or name.lower().endswith(".h5")

    def open(self, name: str) -> Source:
        path = Path(name).expanduser()
        if not self.is_of_features(name):
            return self._trained.open(path, self.given, self.scene)
        if not self.run.features:
            raise InputError(
                f"{name}: {self.run.folder} trained its encoder, so it reads no features"
            )
        slide = None
        if self.features and not name.lower().endswith(".h5"):
            slide = self.level_0(name) if path.exists() else None
            path = find_features(self.features, Row(0, name, (), "", "", "", scene=self.scene))
        file, digests = feature_file(path, slide), digests_of(slide.header) if slide else []
        if problem := mismatch(file, self.run.features, slide, digests):
            raise InputError(problem)
        return file.read()

    def level_0(self, name: str) -> Slide:
        return self._trained.at_level_0(Path(name), self.given, self.scene)

    @cached_property
    def _trained(self) -> Trained:
        return self.run.trained()
