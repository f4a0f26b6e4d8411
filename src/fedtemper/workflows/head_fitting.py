"""The stage before the rounds that fits a pretrained backbone's head, in a simulation or at sites."""

import time
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch
from torch import Tensor

from fedtemper.config.backbone import BackboneConfig
from fedtemper.data.dataset import Images
from fedtemper.evaluation.frozen_backbone import FrozenBackboneEvaluator
from fedtemper.federation.head.solver import SumStatistic, fit_closed_form_head, fit_private_head
from fedtemper.federation.head.statistics import HeadLayout, HeadQuery, compute_statistic
from fedtemper.federation.private.estimator import compute_client_noise_std
from fedtemper.models.backbone import BackboneClassifier, get_pretrained_state, get_saved_state
from fedtemper.models.build import build_network
from fedtemper.models.profile import profile_model, with_layout
from fedtemper.privacy.randomness import Randomness
from fedtemper.progress import Progress
from fedtemper.runs.directory import Run
from fedtemper.seeding import derive_seed
from fedtemper.storage import write_json
from fedtemper.tensors import write_tensors
from fedtemper.workflows.experiment import Experiment
from fedtemper.workflows.setup import Simulation


@dataclass(frozen=True)
class HeadStage:
    """Extracts features and fits the head of an `experiment` whose head is pending."""

    experiment: Experiment
    progress: Progress
    _start_time: float = field(default_factory=time.perf_counter)

    @property
    def _config(self) -> BackboneConfig:
        assert self.experiment.spec.backbone
        return self.experiment.spec.backbone

    @property
    def _network(self) -> BackboneClassifier:
        assert isinstance(self.experiment.network, BackboneClassifier)
        return self.experiment.network

    @cached_property
    def layout(self) -> HeadLayout:
        spec = self.experiment.spec
        widths = self._network.measure_widths(self._config.depths)
        return HeadLayout(len(spec.classes), widths, spec.schedule.rounds if spec.privacy else 0)

    def load_features(self, images: Images) -> list[Tensor]:
        """Return the features of `images` at each candidate depth."""
        experiment = self.experiment
        classifier, device = (
            experiment.create_classifier(self._network),
            torch.device(experiment.spec.runtime.device),
        )
        with FrozenBackboneEvaluator(classifier, self._config, experiment.profile, device) as evaluator:
            return evaluator.load_features(images, self._config.depths, self.progress)

    def fit_head(self, run: Run, sum_statistic: SumStatistic) -> Experiment:
        """Fit the head, store it in the initial weights of `run`, and return the experiment with it."""
        spec, info = self.experiment.spec, run.info
        if spec.privacy:
            head = fit_private_head(self.layout, sum_statistic, spec.privacy.units)
        else:
            head = fit_closed_form_head(
                self.layout, sum_statistic, info["monitored_split"] == "validation", spec.decision.grades
            )
        config = self._config.model_copy(update={"depth": self._config.depths[head.depth_index]})
        network = build_network(config, spec.format, len(spec.classes), spec.model.seed)
        assert isinstance(network, BackboneClassifier)
        network.load_pretrained(get_pretrained_state(self._network))
        network.load_state_dict(head.to_state(spec.model.logit_scale), strict=False)
        profile = with_layout(profile_model(network, spec.format, len(spec.classes)), spec.channels_last)
        note = f"The head uses {config.depth} of the backbone's {config.stage_count} blocks or stages"
        note += f", with shrinkage {head.shrinkage:g}." if head.shrinkage else "."
        self.progress.print_note(note)
        write_tensors(run.initial_file, get_saved_state(network))
        changes = {
            "backbone": config.model_dump(mode="json"),
            "parameters": profile.parameters,
            "head_seconds": time.perf_counter() - self._start_time,
        }
        write_json(run.info_file, info | changes | {"notes": [*info["notes"], note]})
        return replace(
            self.experiment,
            spec=spec.model_copy(update={"backbone": config}),
            network=network,
            profile=profile,
        )


def fit_simulated_head(run: Run, simulation: Simulation, progress: Progress) -> Simulation:
    """Return `simulation` with its closed-form head fitted, or as it is if none is pending."""
    spec, clients = simulation.experiment.spec, simulation.partition.train
    if not spec.is_head_pending:
        return simulation
    stage = HeadStage(simulation.experiment, progress)
    splits = {
        "train": simulation.dataset.images.take(torch.cat([images.rows for images in clients])),
        "validation": simulation.dataset.validation,
    }
    features: dict[str, list[Tensor]] = {}

    def sum_statistic(query: HeadQuery) -> Tensor:
        if query.split not in features:
            features[query.split] = stage.load_features(splits[query.split])
        total = compute_statistic(stage.layout, query, splits[query.split], features[query.split])
        if not spec.privacy:
            return total
        seed = derive_seed(spec.client.seed, "private head", query.index)
        randomness = (
            Randomness.from_seed(seed) if spec.privacy.is_seeded else Randomness.from_system_entropy()
        )
        summed_noise_std = compute_client_noise_std(spec.privacy, len(clients)) * len(clients) ** 0.5
        return total + summed_noise_std * randomness.sample_normal(len(total))

    return replace(simulation, experiment=stage.fit_head(run, sum_statistic))
