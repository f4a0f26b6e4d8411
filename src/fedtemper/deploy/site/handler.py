"""Handles a coordinator's requests at a site, and enforces the rules on what may leave it."""

import shutil
import threading
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from fedtemper.config.arguments import UserCode
from fedtemper.config.resolve import validate_settings
from fedtemper.config.resolved import RuntimeConfig, SynthesisConfig
from fedtemper.config.settings import DataSettings, Settings, SiteSettings
from fedtemper.config.types import SITES
from fedtemper.data.dataset import Dataset, Images
from fedtemper.deploy.protocol import (
    Assess,
    Body,
    DataSummary,
    Describe,
    Done,
    Finish,
    FitHead,
    Hello,
    Message,
    Monitor,
    Pool,
    Pooled,
    Prepare,
    Prepared,
    RequestRejectedError,
    RunAgreement,
    RunRequest,
    TensorPayload,
    Train,
    Transfer,
)
from fedtemper.deploy.site import disclosure
from fedtemper.deploy.site.backbone_store import BackboneStore
from fedtemper.deploy.site.code import create_site_experiment, resolve_site_code
from fedtemper.deploy.site.data import SiteData
from fedtemper.deploy.site.pooling import answer_pooling
from fedtemper.deploy.site.private import PrivateSite, require_privacy
from fedtemper.deploy.site.responder import Responder
from fedtemper.deploy.site.secure import SecureSite
from fedtemper.deploy.site.session import (
    LOCAL_METRICS_FILE,
    PREDICTIONS_FILE,
    Session,
    check_weight,
    open_session,
)
from fedtemper.deploy.site.terms import AcceptedTerms, pin_agreement
from fedtemper.hardware import configure_kernels, tune_malloc, use_torch_threads
from fedtemper.privacy.roster import RunKeys, load_or_create_key
from fedtemper.progress import SILENT, Progress
from fedtemper.report.summary import format_summary
from fedtemper.runs.calibration import Calibration
from fedtemper.runs.directory import Run
from fedtemper.runs.migrations import read_site_fingerprint
from fedtemper.runs.provenance import record_data
from fedtemper.runs.result import write_result
from fedtemper.runs.saved_model import load_saved_state
from fedtemper.storage import exists, read_json, write_json
from fedtemper.synthesis.stage import train_gan
from fedtemper.tensors import Tensors, write_tensors
from fedtemper.workers import CancelledError
from fedtemper.workflows.auto_settings import resolve_runtime_config
from fedtemper.workflows.training import write_run_metadata

_FROZEN = "frozen.safetensors"


class SiteHandler:
    """Answers a coordinator's requests.

    Args:
        name: The site's, from its invitation.
        settings: What the site's operator gave: data, hardware, directories, and what may leave.
        data: Arrays or a torch Dataset, in place of a path.
        code: The custom model and method that the operator gave.
        run: For the site's state and the final model.
        progress: Receives the site's notes.
    """

    def __init__(
        self, name: str, settings: SiteSettings, data: Any, code: UserCode, run: Run, progress: Progress
    ) -> None:
        self.settings, self.code, self.run, self.progress = settings, code, run, progress
        self.name = name
        self.data = SiteData(name, data, run, settings, progress)
        tune_malloc()
        self.is_finished = False
        self._terms: AcceptedTerms | None = None
        self._responder: Responder | None = None
        self._stop_idle_work = threading.Event()
        self._idle_work: threading.Thread | None = None

    def handle_request(self, request: Body, tensors: Tensors) -> Message:
        """Return the response to `request`, or raise `RequestRejectedError` if the operator's rules forbid
        it.
        """
        self.stop_idle_work()
        if isinstance(request, Hello):
            return self._handle_hello(request).to_message()
        assert isinstance(request, RunRequest)
        terms = self._accept(request.agreement)
        if isinstance(request, Pool | Pooled):
            self._responder = None  # the split may change
            return answer_pooling(request, tensors, terms, self.data, self.settings, self.progress)
        if isinstance(request, Transfer):
            return self._open_backbone_store(request.agreement).receive_chunk(request, tensors).to_message()
        if isinstance(request, Prepare):
            write_tensors(terms.state_directory / _FROZEN, tensors)
        with configure_kernels(deterministic=request.agreement.spec.runtime.deterministic):
            responder = self._responder = self._responder or self._open_session(terms)
            match request:
                case Train() | Monitor() | Assess() | Describe():
                    return responder.respond(request, TensorPayload(tensors))
                case FitHead():
                    return responder.head_responder.respond(request, TensorPayload(tensors))
                case Finish():
                    return self._save_model(responder.session, tensors, request.calibration).to_message()
        return Prepared(gan_verdict=responder.session.gan_verdict).to_message()

    def check(self, request: Hello | RunRequest) -> DataSummary | None:
        """Raise any error that would stop this site in the run. Return a summary only for a `Hello`."""
        if isinstance(request, Hello):
            return self._summarize_data(request)[0].model_copy(update={"is_trial": True})
        spec = request.agreement.spec
        self._check_terms(
            request.agreement.run_key, spec.schedule.secure_sum, request.agreement.is_evaluation
        )
        resolve_site_code(self.code, spec.model.model, spec.method.method)
        self._read_dataset(request.agreement)
        return None

    def end_evaluation(self) -> None:
        if self._responder and exists(metrics := self._responder.session.state / LOCAL_METRICS_FILE):
            self.progress.print_note(
                f"At this site: {format_summary(read_json(metrics))} The details are in {metrics}."
            )
        self.is_finished = True

    def stop_idle_work(self) -> None:
        self._stop_idle_work.set()
        if self._idle_work:
            self._idle_work.join()

    def _resolve_runtime(self, deterministic: bool) -> RuntimeConfig:
        return resolve_runtime_config(self.settings).model_copy(update={"deterministic": deterministic})

    def _handle_hello(self, hello: Hello) -> DataSummary:
        summary, dataset = self._summarize_data(hello)
        if hello.synthesis.synthesis in ("pooled", "ensemble") and not hello.is_evaluation:
            self._start_gan(dataset.train, hello.synthesis, self._resolve_runtime(hello.deterministic))
        return summary.model_copy(
            update={"key": self._load_keys(hello.run_key).sign_exchange_key() if hello.secure_sum else None}
        )

    def _summarize_data(self, hello: Hello) -> tuple[DataSummary, Dataset]:
        self._check_terms(hello.run_key, hello.secure_sum, hello.is_evaluation)
        require_privacy(self.settings, hello.is_private and not hello.is_evaluation)
        resolve_site_code(self.code, hello.model, hello.method)
        image_settings = {
            "image_size": hello.image_size,
            "max_side": hello.max_side,
            "channels": hello.channels,
            "window": hello.window,
        }
        reading = self._get_reading_settings(hello.calibrate, image_settings)
        if hello.is_evaluation:
            dataset = self.data.read_unseen(reading, hello.inherited_format, hello.earlier_run)
        else:
            dataset = self.data.read(reading, hello.inherited_format, hello.earlier_run, hello.is_private)
        return disclosure.summarize_data(dataset, reading, hello), dataset

    def _get_reading_settings(self, calibrate: bool, image_settings: Mapping[str, Any]) -> SiteSettings:
        """Return the settings to read the data with.

        Under a privacy budget, no validation split is automatic.

        They get no noise, and might have been the protected training images of another run.
        """
        is_automatic = calibrate and not self.settings.max_dp_epsilon
        validation = self.settings.validation if is_automatic else self.settings.validation or 0
        return self.settings.model_copy(update={**image_settings, "validation": validation})

    def _check_terms(self, run_key: str, secure_sum: bool, is_evaluation: bool) -> None:
        """Raise `RequestRejectedError` if the run conflicts with this site's directory or disclosure
        settings.
        """
        if self._terms and self._terms.agreement.run_key != run_key:
            raise RequestRejectedError(
                "another run", "The coordinator has begun another run. To take part, join again."
            )
        if not is_evaluation and self.run.is_started and self.run.info.get("run_key") != run_key:
            raise RequestRejectedError(
                "folder", f"{self.run.path} holds another run's model. Choose another --out."
            )
        if not (secure_sum or (is_evaluation and self.settings.share_figures)):
            disclosure.require_plain(self.settings)
        if self.settings.roster and not secure_sum:
            raise RequestRejectedError(
                "roster", "This run has no secure aggregation, and so no roster. Leave --roster out."
            )

    def _load_keys(self, run_key: str) -> RunKeys:
        assert self.settings.identity
        identity = load_or_create_key(Path(self.settings.identity), Ed25519PrivateKey.generate)
        exchange = load_or_create_key(
            self._get_state_directory(run_key) / "exchange.key", X25519PrivateKey.generate
        )
        return RunKeys(self.name, run_key, identity, exchange)

    def _start_gan(self, images: Images, config: SynthesisConfig, runtime: RuntimeConfig) -> None:
        """Train this site's GAN in the background, while the other sites are joining."""

        def train() -> None:
            with (
                suppress(CancelledError),
                use_torch_threads(1),
                configure_kernels(deterministic=runtime.deterministic),
            ):
                train_gan(images, config, runtime, self._stop_idle_work, lambda steps=1, status="": None)

        self.progress.print_note("Training this site's GAN while the others join.")
        self._stop_idle_work.clear()
        self._idle_work = threading.Thread(target=train)
        self._idle_work.start()

    def _accept(self, agreement: RunAgreement) -> AcceptedTerms:
        """Check `agreement` against the operator's rules and the run's first agreement, and read the data."""
        if self._terms and self._terms.agreement == agreement:
            return self._terms
        spec, secure = agreement.spec, None
        progress = SILENT if self._terms else self.progress  # the agreement changes once the head is fitted
        self._check_terms(agreement.run_key, spec.schedule.secure_sum, agreement.is_evaluation)
        is_private = spec.privacy is not None and not spec.privacy.is_seeded
        require_privacy(self.settings, is_private and not agreement.is_evaluation)
        if agreement.local_member.name != self.name:
            raise RequestRejectedError("roster", "The coordinator takes this site for another.")
        state = self._get_state_directory(agreement.run_key)
        if spec.schedule.secure_sum:
            secure = SecureSite(self._load_keys(agreement.run_key), agreement, self.settings, state, progress)
            if not agreement.is_evaluation:
                check_weight(agreement)
        is_noised = spec.privacy and not agreement.is_evaluation
        private = PrivateSite(agreement, self.settings, state, progress) if is_noised else None
        pin_agreement(agreement, state)
        dataset = self._read_dataset(agreement)
        if is_private and private:
            self.data.protect_units(dataset)
        self._terms, self._responder = AcceptedTerms(agreement, state, dataset, secure, private), None
        return self._terms

    def _open_session(self, terms: AcceptedTerms) -> Responder:
        agreement, state = terms.agreement, terms.state_directory
        runtime = self._resolve_runtime(agreement.spec.runtime.deterministic)
        experiment = create_site_experiment(
            agreement, self.code, runtime, state / _FROZEN, self._open_backbone_store(agreement)
        )
        session = open_session(agreement, experiment, terms.dataset, state, self.progress)
        return Responder(session, terms, self.settings)

    def _open_backbone_store(self, agreement: RunAgreement) -> BackboneStore:
        digest = agreement.spec.backbone.weights_digest if agreement.spec.backbone else None
        return BackboneStore(self.run, self._get_state_directory(agreement.run_key), digest)

    def _read_dataset(self, agreement: RunAgreement) -> Dataset:
        image_format = agreement.spec.format
        reading = self._get_reading_settings(
            agreement.spec.decision.calibrate, image_format.to_size_settings()
        )
        if agreement.is_evaluation:
            return self.data.read_unseen(reading, image_format, agreement.earlier_run)
        return self.data.read_for_run(reading, agreement, self._get_state_directory(agreement.run_key))

    def _get_state_directory(self, run_key: str) -> Path:
        """Return the directory for `run_key`. Only its owner can read it, since it holds the masking key."""
        directory = self.run.path / "state" / run_key
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        return directory

    def _save_model(self, session: Session, weights: Tensors, calibration: Calibration | None) -> Done:
        """Write the final model as a run directory, which all commands can open."""
        experiment, agreement = session.experiment, session.agreement
        if agreement.is_evaluation:
            raise RequestRejectedError("unreadable", "The coordinator hands out a model after an evaluation.")
        load_saved_state(experiment.network, weights, self.run)
        self._open_backbone_store(agreement).move_to_run()
        if calibration:
            calibration.save(self.run)
        write_tensors(self.run.model_file, weights)
        record_data(
            self.run,
            session.dataset,
            self.data.load_parent_fingerprints(self.settings, agreement.earlier_run),
        )
        site_settings = validate_settings(
            Settings, self.settings.model_dump(include=set(DataSettings.model_fields)) | {"data": SITES}
        )
        if self.settings.model:  # the name by which this site's operator opens it
            model = experiment.spec.model.model_copy(update={"model": self.settings.model})
            experiment = replace(experiment, spec=experiment.spec.model_copy(update={"model": model}))
        if privacy := experiment.spec.privacy:  # the guarantee that holds for this site's data
            privacy = privacy.model_copy(update={"unit": session.dataset.identities.unit})
            experiment = replace(experiment, spec=experiment.spec.model_copy(update={"privacy": privacy}))
        data_info = {
            "data": self.data.description,
            "run_key": agreement.run_key,
            "fingerprint": session.dataset.compute_fingerprint(),
            "reading_version": read_site_fingerprint(session.state)[1],
            "is_duplicate_checked": not session.is_unchecked,
            "data_path": self.settings.data,
            "monitored_split": agreement.monitored_split,
            "clients": {member.name: member.train_images for member in agreement.members},
        }
        write_run_metadata(
            self.run,
            site_settings.model_copy(update={"partition": "by-site", "clients": len(agreement.members)}),
            experiment,
            data_info,
        )
        if exists(session.state / LOCAL_METRICS_FILE):
            metrics = read_json(session.state / LOCAL_METRICS_FILE)
            write_json(self.run.path / LOCAL_METRICS_FILE, metrics)
            shutil.copyfile(session.state / PREDICTIONS_FILE, self.run.predictions_file)
            write_result(self.run, metrics)
        self.is_finished = True
        return Done()
