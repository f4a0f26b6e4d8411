"""A site's images, split once for a run and kept apart from what earlier runs trained on."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from fedtemper.config.image_format import ImageFormat
from fedtemper.config.settings import SiteSettings
from fedtemper.data.class_names import find_name
from fedtemper.data.dataset import Dataset, Split
from fedtemper.data.fingerprints import TrainingFingerprints
from fedtemper.data.loading import RecordedData, load_dataset, read_and_match, reload_dataset, with_split
from fedtemper.data.public_sizes import estimate_split_sizes
from fedtemper.deploy.protocol import RequestRejectedError, RunAgreement
from fedtemper.deploy.site.disclosure import get_announced_sizes
from fedtemper.deploy.site.private import open_budget
from fedtemper.deploy.site.protected_units import load_protected_units, record_protected_units
from fedtemper.federation.estimator import MIN_IMAGE_COUNT
from fedtemper.progress import Progress
from fedtemper.runs.directory import Run
from fedtemper.runs.migrations import FORMAT_VERSION, read_site_fingerprint
from fedtemper.runs.migrations.reading import get_reading_rules
from fedtemper.runs.provenance import load_fingerprints, load_recorded_data, with_validation
from fedtemper.storage import exists, write_json
from fedtemper.workflows.held_out import select_unseen_images


class SiteData:
    def __init__(
        self, name: str, data_object: Any, run: Run, settings: SiteSettings, progress: Progress
    ) -> None:
        self.data_object, self.run, self.progress = data_object, run, progress
        self._settings, self.description = settings, f"the data of {name}"

    def read(
        self,
        settings: SiteSettings,
        model_format: ImageFormat | None,
        parent_run_key: str | None,
        is_private: bool,
    ) -> Dataset:
        """Return the data with a new split. With `is_private`, no protected unit is held out."""
        history = self.load_parent_fingerprints(settings, parent_run_key)
        if is_private:
            history = self._add_protected_units(history)
        dataset = load_dataset(
            settings, self.data_object, self.progress, model_format=model_format, history=history
        )
        distinct = len(set(dataset.identities.hashes[dataset.split.train].tolist()))
        if distinct < MIN_IMAGE_COUNT:
            raise RequestRejectedError(
                "data",
                f"This site has {distinct} distinct training images, and needs {MIN_IMAGE_COUNT}: an update "
                "from fewer can be inverted to show them. Add images, or lower --test-fraction.",
            )
        return dataset

    def read_unseen(
        self, settings: SiteSettings, model_format: ImageFormat | None, parent_run_key: str | None
    ) -> Dataset:
        """Return the data with only a test split: that of the earlier run, or all that the model has not
        seen.
        """
        parent_run = self._find_parent_run(settings, parent_run_key)
        recorded = load_recorded_data(parent_run) if parent_run else None
        dataset, is_own_data = read_and_match(
            settings, self.data_object, self.progress, model_format, recorded
        )
        nominal_count = len(dataset.given_split.test) or len(dataset.images)
        if parent_run and is_own_data:
            nominal_count = estimate_split_sizes(dataset, parent_run.settings)["test"]
            dataset = dataset.drop_leaked_images()
            test = select_unseen_images(dataset, "test", self._add_protected_units(None), settings)
            test = replace(test, left_out=test.left_out + dataset.split.left_out.get("test", 0))
        else:
            split = "test" if dataset.split.has_own_test else "all"
            history = self._add_protected_units(
                with_validation(self.load_parent_fingerprints(settings, parent_run_key))
            )
            test = select_unseen_images(dataset, split, history, settings)
        empty = np.zeros(0, np.int64)
        only_test = Split(empty, empty, test.images.rows.numpy(), True, {"test": test.left_out})
        nominal_split = Split(empty, empty, np.arange(nominal_count), True)  # whose size is announced
        return replace(dataset.with_patient_groups(), split=only_test, given_split=nominal_split)

    def read_for_run(self, settings: SiteSettings, agreement: RunAgreement, state: Path) -> Dataset:
        """Return the data with the split that the run began with, which the directory `state` stores."""
        fingerprint_file, split_file = state / "data.json", state / self.run.split_file.name
        if exists(fingerprint_file):
            fingerprint, version = read_site_fingerprint(state)
            split = Split.load(split_file) if exists(split_file) else None
            recorded = RecordedData(fingerprint, split, get_reading_rules(version))
            dataset = reload_dataset(
                settings, self.data_object, self.progress, agreement.spec.format, recorded
            )
        else:
            is_private = agreement.spec.privacy is not None
            dataset = self.read(settings, agreement.spec.format, agreement.earlier_run, is_private)
        secure_sum = agreement.spec.schedule.secure_sum
        if not (
            dataset
            # A run of format 3 has the exact size.
            and agreement.local_member.train_images
            in (get_announced_sizes(dataset, settings, secure_sum)["train"], len(dataset.train))
            and all(find_name(name, agreement.spec.classes) for name in dataset.classes)
        ):
            raise RequestRejectedError("data", "The data has changed since this run began. Restore it.")
        if not exists(fingerprint_file):
            dataset.split.save(split_file)
            write_json(
                fingerprint_file,
                {"format_version": FORMAT_VERSION, "fingerprint": dataset.compute_fingerprint()},
            )
        return dataset

    def protect_units(self, dataset: Dataset) -> None:
        """Record that the training split of `dataset` is about to be used under differential privacy."""
        assert self._settings.identity
        history = self._add_protected_units(TrainingFingerprints.from_dataset(dataset))
        assert history
        record_protected_units(Path(self._settings.identity), history)

    def is_checked(self, dataset: Dataset, agreement: RunAgreement) -> bool:
        """Return whether `dataset` has the earlier run's test split, already checked for duplicates."""
        parent_run = self._find_parent_run(self._settings, agreement.earlier_run)
        if not (parent_run and parent_run.info.get("is_duplicate_checked")):
            return False
        recorded = load_recorded_data(parent_run)
        same = recorded and with_split(dataset, recorded)
        return bool(same and np.array_equal(same.split.test, dataset.split.test))

    def _add_protected_units(self, history: TrainingFingerprints | None) -> TrainingFingerprints | None:
        assert self._settings.identity
        protected = load_protected_units(Path(self._settings.identity))
        # Runs of format 3 kept no such record, but their directories have one.
        for run_key in open_budget(self._settings).list_run_keys() if protected is None else ():
            with suppress(RequestRejectedError):
                if parent_run := load_fingerprints(self._find_run(run_key)):
                    protected = parent_run.join(protected)
        if history is None or protected is None:
            return history or protected
        return replace(history.join(protected), calibrated_on=history.calibrated_on)

    def load_parent_fingerprints(
        self, settings: SiteSettings, parent_run_key: str | None
    ) -> TrainingFingerprints | None:
        """Return what the initial model was trained on at this site, by `--init` or else by
        `parent_run_key`.
        """
        parent_run = self._find_parent_run(settings, parent_run_key)
        return (
            (load_fingerprints(parent_run) or self._recover_fingerprints(parent_run, settings))
            if parent_run
            else None
        )

    def _find_parent_run(self, settings: SiteSettings, run_key: str | None) -> Run | None:
        if settings.init:
            return Run.open(settings.init)
        return self._find_run(run_key) if run_key else None

    def _find_run(self, run_key: str) -> Run:
        for state in sorted(self.run.path.absolute().parent.glob(f"*/state/{run_key}")):
            info = result.info if (result := Run(state.parents[1])).is_started else {}
            if (info.get("run_key"), info.get("data")) == (run_key, self.description):
                return result
        raise RequestRejectedError(
            "earlier",
            "This run starts from a model that this site helped to train, and those images must stay out of "
            "its test split. Give this site's directory of that run as --init.",
        )

    def _recover_fingerprints(self, parent_run: Run, settings: SiteSettings) -> TrainingFingerprints:
        """Return the fingerprints of a site directory from before format 3, whose data must be unchanged."""
        recorded, former = load_recorded_data(parent_run), parent_run.settings
        fractions = {name: getattr(former, name) for name in ("test_fraction", "validation", "train_samples")}
        reading = settings.model_copy(update=fractions)
        dataset = recorded and reload_dataset(
            reading, self.data_object, self.progress, parent_run.format, recorded
        )
        if not dataset:
            raise RequestRejectedError(
                "earlier",
                f"{parent_run.path} has no record of the images that it trained on, and they are not these. "
                f"Make one with: {parent_run.format_command('evaluate')} --data THAT_DATA",
            )
        return TrainingFingerprints.from_dataset(dataset)
