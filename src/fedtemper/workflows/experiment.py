"""A run's spec with its network and method, and the trainers, server and evaluators that follow from them."""

from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import torch
from torch import nn

from fedtemper.config.arguments import UserCode
from fedtemper.config.resolve import get_code_name
from fedtemper.config.settings import Settings
from fedtemper.errors import UsageError
from fedtemper.evaluation.clinical import DecisionContext
from fedtemper.evaluation.evaluate import CustomAttack, EvaluationSpec
from fedtemper.evaluation.evaluator import Evaluator
from fedtemper.evaluation.frozen_backbone import FrozenBackboneEvaluator
from fedtemper.federation.aggregation.anomaly_scoring import ClientAnomalyScorer
from fedtemper.federation.aggregation.base import Aggregation
from fedtemper.federation.aggregation.mean import WeightedMean
from fedtemper.federation.aggregation.robust import RobustAggregation
from fedtemper.federation.aggregation.rules import BUILT_IN_RULES
from fedtemper.federation.aggregation.secure import SecureAggregation
from fedtemper.federation.algorithms import ClientAlgorithm, load_algorithm_class
from fedtemper.federation.client import Client, ClientData
from fedtemper.federation.concealment import Concealment
from fedtemper.federation.messages import ClientSize
from fedtemper.federation.optimizers.adam import Adam, FinetuningAdam
from fedtemper.federation.optimizers.base import ConstantRate, Optimizer, WarmupAndDecay
from fedtemper.federation.optimizers.muon import WhitenedMuon
from fedtemper.federation.optimizers.private_muon import PrivateMuon
from fedtemper.federation.optimizers.sgd import Momentum, Sgd
from fedtemper.federation.planning import Planner
from fedtemper.federation.private.check import raise_if_stateful, supports_batched_clipping
from fedtemper.federation.private.estimator import PrivateEstimator
from fedtemper.federation.private.layers import list_layers
from fedtemper.federation.private.whitening import Whitening
from fedtemper.federation.rounds import Server
from fedtemper.federation.trainer import Trainer
from fedtemper.methods.base import Method, load_method_class
from fedtemper.metrics.calibration_parameters import CalibrationParameters
from fedtemper.models.backbone import BackboneClassifier, is_pretrained_name
from fedtemper.models.batch_norm import replace_with_group_norm
from fedtemper.models.classifier import Classifier
from fedtemper.models.flat import FlatNetwork
from fedtemper.models.profile import ModelProfile, check_trainable, profile_model, verify_profile, with_layout
from fedtemper.runs.directory import Run, require_named_code
from fedtemper.runs.saved_model import load_initial_weights, restore_network
from fedtemper.workflows.auto_settings import DataStatistics, choose_model, resolve_runtime_config
from fedtemper.workflows.cuda_graphs import can_use_cuda_graphs
from fedtemper.workflows.networks import create_network
from fedtemper.workflows.spec import RunSpec, list_spec_notes, load_spec, resolve_spec

_PRETRAINED_RATE_FACTOR = 0.075  # of the rate of the head and the adapters
_NEW_HEAD_BOOST = 10  # the last layer of a pretrained network is usually new, and must catch up


@dataclass(frozen=True)
class Experiment:
    spec: RunSpec
    network: nn.Module  # with the starting weights
    profile: ModelProfile
    method: type[Method]
    notes: list[str] = field(default_factory=list)
    code: UserCode = field(default_factory=UserCode)

    @property
    def algorithm(self) -> ClientAlgorithm:
        return load_algorithm_class(self.spec.client.aggregator)(self.spec.client)

    def create_evaluation_spec(self, decision: CalibrationParameters | None = None) -> EvaluationSpec:
        spec, config = self.spec, self.spec.evaluation
        decision_context = DecisionContext.from_config(spec.decision, decision)
        return EvaluationSpec(
            spec.classes,
            spec.threat,
            config.attacks,
            config.samples,
            config.seed,
            decision_context,
            load_custom_attacks(config.attacks, self.code),
        )

    def create_trainer(self) -> Trainer:
        spec = self.spec
        method = self.method(spec.method)
        names = (spec.model.model, spec.method.method, spec.client.aggregator)
        # Not in the spec: a site has its own device, and `resume` may be given another model.
        uses_cuda_graphs = self.code.model is None and can_use_cuda_graphs(
            spec.runtime.device, *names, spec.client.batch_size, self.profile
        )
        return Trainer(
            self.network, self.profile, len(spec.classes), method, spec.client, spec.runtime, uses_cuda_graphs
        )

    def create_planner(self, sizes: list[ClientSize]) -> Planner:
        return Planner(self.spec.schedule, self.spec.threat, self.algorithm, sizes, self.spec.privacy)

    def create_server(self, initial: FlatNetwork, sizes: list[ClientSize]) -> Server:
        spec, algorithm = self.spec, self.algorithm
        averages_models = algorithm.trains_locally and spec.server.server_optimizer in ("sgd", "momentum")
        rate = spec.server.server_rate
        server = Server(
            self.create_planner(sizes),
            self._create_aggregation(initial, len(sizes)),
            self._create_optimizer(initial),
            ConstantRate(rate) if averages_models else WarmupAndDecay(rate, spec.schedule.rounds),
        )
        if isinstance(server.optimizer, PrivateMuon):
            return replace(server, whiten=Whitening(self.create_trainer(), spec.format))
        return server

    def create_client(self, data: ClientData, concealment: Concealment | None = None) -> Client:
        public_size = concealment.public_size if concealment else data.size
        if privacy := self.spec.privacy:  # its noise conceals more than the dither does
            create_estimator = partial(PrivateEstimator, privacy, public_size.real, self._clips_in_batches)
            return Client(data, self.algorithm, create_estimator, public_size)
        return Client(data, self.algorithm, announced_size=public_size, concealment=concealment)

    def check_privacy(self) -> None:
        if self.spec.privacy:
            raise_if_stateful(self.create_trainer(), self.spec.format)

    @cached_property
    def _clips_in_batches(self) -> bool:
        return supports_batched_clipping(self.create_trainer(), self.spec.format)

    def create_classifier(
        self, network: nn.Module, decision: CalibrationParameters | None = None
    ) -> Classifier:
        return Classifier(network, self.spec.model, self.spec.classes, self.spec.format, decision).eval()

    def create_evaluator(
        self, network: nn.Module, decision: CalibrationParameters | None = None
    ) -> Evaluator:
        classifier, device = self.create_classifier(network, decision), torch.device(self.spec.runtime.device)
        if (backbone := self.spec.backbone) and backbone.finetune in ("none", "head"):
            return FrozenBackboneEvaluator(classifier, backbone, self.profile, device)
        return Evaluator(classifier, self.profile, self.spec.format, device)

    def _create_aggregation(self, initial: FlatNetwork, client_count: int) -> Aggregation:
        config, population_keys = self.spec.server, self.algorithm.population_keys
        if self.spec.schedule.secure_sum:
            return SecureAggregation(initial.sizes, population_keys)
        if config.combine == "mean":
            return WeightedMean(population_keys)
        rule = BUILT_IN_RULES.get(config.combine) or self.code.load_function(config.combine, "combine")
        anomaly_scorer = (
            ClientAnomalyScorer(initial.slices, client_count) if config.combine == "robust" else None
        )
        return RobustAggregation(rule, config.tolerate, anomaly_scorer, population_keys)

    def _create_optimizer(self, initial: FlatNetwork) -> Optimizer:
        config = self.spec.server
        match config.server_optimizer:
            case "sgd":
                return Sgd()
            case "momentum":
                return Momentum(accumulates=self.algorithm.trains_locally)
            case "adam" if isinstance(self.network, BackboneClassifier):
                factors = torch.ones_like(initial.parameters)
                for parameter_slice in initial.slices:
                    if is_pretrained_name(parameter_slice.name):
                        parameter_slice.view(factors).fill_(_PRETRAINED_RATE_FACTOR)
                return FinetuningAdam(factors)
            case "adam":
                return Adam()
            case "muon" if self.spec.privacy:
                dtype = getattr(torch, self.spec.runtime.precision)
                return PrivateMuon(
                    list_layers(initial), self.profile.head, decay=config.server_decay, dtype=dtype
                )
            case "muon":
                return WhitenedMuon(
                    initial.slices,
                    initial.parameters,
                    self.profile.head,
                    decay=config.server_decay,
                    head_boost=_NEW_HEAD_BOOST if config.pretrained else 1,
                    logit_scale=self.spec.model.logit_scale,
                    dtype=getattr(torch, self.spec.runtime.precision),
                )


def load_custom_attacks(names: tuple[str, ...], code: UserCode) -> dict[str, CustomAttack]:
    return {name: code.load_function(name, "attacks") for name in names if ":" in name}


def check_functions(settings: Settings, code: UserCode) -> None:
    """Import the custom attacks, rule and poison in `settings`, so that errors appear before training."""
    load_custom_attacks(settings.attacks, code)
    for setting in ("combine", "poison"):
        if ":" in getattr(settings, setting):
            code.load_function(getattr(settings, setting), setting)


def create_experiment(
    settings: Settings, code: UserCode, data: DataStatistics, main_run: Run | None = None
) -> Experiment:
    """Build and validate the network, and resolve every automatic setting. A fold gives its `main_run`."""
    method, classes = load_method_class(code.method or settings.method), len(data.classes)
    source = choose_model(settings, data.format, sum(data.sizes)) if code.model is None else code.model
    network, backbone = create_network(settings, source, data.format, classes, main_run)
    profile, device = (
        profile_model(network, data.format, classes),
        resolve_runtime_config(settings).device,
    )
    check_trainable(network, data.format, device)
    profile = verify_profile(device, profile, network, data.format)
    spec = resolve_spec(settings, data, network, profile, method).model_copy(update={"backbone": backbone})
    notes = list_spec_notes(spec, settings)
    if spec.model.batch_norm == "group":
        replace_with_group_norm(network)
    if settings.init:
        parent_run = Run.open(settings.init, finished=True)
        notes.insert(
            0, load_initial_weights(parent_run, network, data.classes, profile.head, spec.model.logit_scale)
        )
    experiment = Experiment(spec, network, profile, method, notes, code)
    check_functions(settings, code)
    experiment.check_privacy()
    return experiment


def load_experiment(run: Run, code: UserCode) -> Experiment:
    """Return the experiment that `run` began with."""
    settings = run.settings
    if settings.device != "cpu" and not torch.cuda.is_available():
        raise UsageError(
            f'This run trains on a GPU. Go on where there is one, or set device = "cpu" in {run.config_file}.'
        )
    require_named_code(run, "method", code.method)
    if code.method and get_code_name(code.method) != settings.method:
        raise UsageError(
            f"{run.path} trains with the method {settings.method}, and not {get_code_name(code.method)}."
        )
    is_head_pending = run.backbone and run.backbone.is_head_pending
    network = restore_network(run, None if is_head_pending else run.initial_file, code.model)
    profile = profile_model(network, run.format, len(run.info["classes"]))
    spec = load_spec(run, profile)
    method = load_method_class(code.method or settings.method)
    return Experiment(spec, network, with_layout(profile, spec.channels_last), method, code=code)
