"""A run's spec, which combines all its resolved configs."""

from torch import nn

from fedtemper.attacks.threat import ThreatModel
from fedtemper.config.backbone import BackboneConfig
from fedtemper.config.finetuning import can_fit_head
from fedtemper.config.grades import resolve_grades
from fedtemper.config.image_format import ImageFormat
from fedtemper.config.resolved import (
    ClientConfig,
    Config,
    DecisionConfig,
    EvaluationConfig,
    MethodConfig,
    ModelConfig,
    Name,
    PrivacyConfig,
    RuntimeConfig,
    ScheduleConfig,
    ServerConfig,
    SynthesisConfig,
)
from fedtemper.config.settings import Settings
from fedtemper.errors import UsageError, format_list, to_cli_flag
from fedtemper.evaluation.evaluate import MONITORED_ATTACKS
from fedtemper.federation.estimator import MIN_IMAGE_COUNT
from fedtemper.methods.base import Method
from fedtemper.models.pretrained import is_pretrained
from fedtemper.models.profile import ModelProfile
from fedtemper.privacy.planning import describe_expected_cost
from fedtemper.privacy.statement import format_guarantee
from fedtemper.runs.directory import Run
from fedtemper.runs.migrations.timm_models import load_backbone_config
from fedtemper.workflows import auto_settings as auto
from fedtemper.workflows.auto_settings import DataStatistics

_PROBE_MONITORED_ATTACKS = 2
_BATCH_NORM_NOTES = {
    "batch": "BatchNorm uses each batch's statistics; the running ones are averaged over clients.",
    "frozen": "BatchNorm statistics are frozen, so that a client's class mix cannot shift them.",
    "group": "BatchNorm layers became GroupNorm, which a client's class mix cannot shift.",
}


class RunSpec(Config):
    """Everything that decides a run, with every choice made. It holds no path, so sites get it whole."""

    recipe: Name
    classes: tuple[Name, ...]
    format: ImageFormat
    channels_last: bool  # the memory order of kernels in the vector of weights
    threat: ThreatModel
    model: ModelConfig
    method: MethodConfig
    client: ClientConfig
    schedule: ScheduleConfig
    server: ServerConfig
    synthesis: SynthesisConfig
    evaluation: EvaluationConfig
    decision: DecisionConfig
    runtime: RuntimeConfig
    privacy: PrivacyConfig | None = None
    backbone: BackboneConfig | None = None  # of a timm model

    @property
    def is_probe(self) -> bool:
        """Whether the closed-form head is the whole model, so that no round trains anything."""
        return bool(self.backbone and self.backbone.is_probe)

    @property
    def is_head_pending(self) -> bool:
        return bool(self.backbone and self.backbone.is_head_pending)

    @property
    def monitored_attack_count(self) -> int:
        """The number of images that are attacked whenever accuracy is monitored."""
        if self.is_probe:  # the final evaluation follows at once
            return _PROBE_MONITORED_ATTACKS
        return MIN_IMAGE_COUNT if self.backbone and self.backbone.finetune else MONITORED_ATTACKS

    def to_settings(self, settings: Settings) -> Settings:
        """Return `settings` with every choice of this spec filled in, for config.toml."""
        chosen: dict[str, object] = {"recipe": self.recipe, "epsilon": self.threat.epsilon}
        for _, part in self:
            if isinstance(part, Config) and part is not self.privacy:
                chosen |= {name: value for name, value in part if name in Settings.model_fields}
        if self.backbone:
            chosen["finetune"] = self.backbone.finetune
        if self.decision.grades:
            order = sorted(zip(self.decision.grades, self.classes, strict=True))
            chosen |= {"task": "ordinal", "class_order": tuple(name for _, name in order)}
        if settings.secure_sum is None and not self.schedule.secure_sum:
            del chosen["secure_sum"]  # written out, it would tell a private run not to share its noise
        return settings.model_copy(
            update=chosen | {"partition_seed": auto.resolve_partition_config(settings).partition_seed}
        )


def resolve_spec(
    settings: Settings, data: DataStatistics, network: nn.Module, profile: ModelProfile, method: type[Method]
) -> RunSpec:
    """Return the spec of a new run, with every automatic choice made.

    Args:
        settings: The validated settings.
        data: The statistics of the training data.
        network: The initial network, which is not modified.
        profile: The network's profile.
        method: The training objective.
    """
    if settings.operating_point != "auto" and not data.has_validation:
        raise UsageError("An --operating-point needs validation images. Raise --validation, or add images.")
    pretrained = settings.pretrained
    if pretrained is None:
        pretrained = bool(settings.init or settings.finetune) or is_pretrained(network)
    method_config = auto.resolve_method_config(settings, method, data.classes)
    schedule = auto.resolve_schedule_config(settings, len(data.sizes), method.has_adversary)
    model = auto.resolve_model_config(settings, data, network, method_config.logit_scale, pretrained)
    client = auto.resolve_client_config(settings, data, model, schedule.attack_steps)
    privacy = auto.resolve_privacy_config(settings, data, client.round_images)
    costs = auto.estimate_client_costs(settings, data, client, schedule)
    runtime = auto.resolve_parallelism(settings, model.model, profile, len(data.sizes), costs)
    passes = sum(costs) * (3 + 2 * schedule.attack_steps) / (2 if runtime.precision == "bfloat16" else 1)
    return RunSpec(
        recipe=settings.recipe,
        classes=data.classes,
        format=data.format,
        channels_last=profile.channels_last,
        threat=ThreatModel(settings.epsilon, settings.norm),
        model=model,
        method=method_config,
        client=client,
        schedule=schedule,
        server=auto.resolve_server_config(settings, data, client.round_images, privacy, pretrained),
        synthesis=SynthesisConfig.from_settings(settings),
        evaluation=auto.resolve_evaluation_config(settings, data, model.views, passes),
        decision=auto.resolve_decision_config(settings, data.classes),
        runtime=runtime,
        privacy=privacy,
    )


def load_spec(run: Run, profile: ModelProfile) -> RunSpec:
    """Return the spec that `run` began with. If it stored no memory format, that of `profile` applies."""
    info = run.info
    if info.get("privacy") and info["privacy"]["rounds"] != run.settings.rounds:
        raise UsageError(
            f"This run's noise is for {info['privacy']['rounds']} rounds. Restore {run.config_file}."
        )
    channels_last = info.get("channels_last", profile.channels_last)
    spec = build_spec(run.settings, tuple(info["classes"]), run.format, channels_last, info.get("privacy"))
    return spec.model_copy(update={"backbone": load_backbone_config(run)})


def build_spec(
    settings: Settings,
    classes: tuple[str, ...],
    image_format: ImageFormat,
    channels_last: bool,
    privacy: PrivacyConfig | None = None,
) -> RunSpec:
    """Return the spec for `settings` that are already resolved, such as those in a run's config.toml."""
    schedule = auto.resolve_schedule_config(settings, settings.clients, has_adversary=True)
    return RunSpec(
        recipe=settings.recipe,
        classes=classes,
        format=image_format,
        channels_last=channels_last,
        threat=ThreatModel(settings.epsilon, settings.norm),
        model=ModelConfig.from_settings(settings),
        method=MethodConfig.from_settings(settings, grades=resolve_grades(settings, classes)),
        client=ClientConfig.from_settings(settings),
        schedule=schedule,
        server=ServerConfig.from_settings(settings),
        synthesis=SynthesisConfig.from_settings(settings),
        evaluation=EvaluationConfig.from_settings(settings),
        decision=auto.resolve_decision_config(settings, classes),
        runtime=RuntimeConfig.from_settings(settings),
        privacy=privacy,
    )


def list_spec_notes(spec: RunSpec, settings: Settings) -> list[str]:
    """Return what the user should know about the choices that led from `settings` to `spec`."""
    notes = [_BATCH_NORM_NOTES[spec.model.batch_norm]] if spec.model.batch_norm else []
    ignored_flags = [
        to_cli_flag(name)
        for name in ("learning_rate", "momentum", "local_epochs", "local_steps")
        if getattr(settings, name) != Settings.model_fields[name].default
    ]
    if ignored_flags and not auto.is_trained_locally(settings):
        notes.append(
            f"Clients send one gradient, so {format_list(ignored_flags)} has no effect; "
            "see --server-rate and --round-images."
        )
    if settings.finetune and not can_fit_head(settings) and not settings.init:
        notes.append("The closed-form head is skipped, so the head starts at zero.")
    if spec.server.pretrained and not settings.finetune and spec.server.server_optimizer == "muon":
        notes.append("The weights are pretrained, so the server takes small steps (--pretrained).")
    if (settings.workers or 1) > (workers := spec.runtime.workers):
        notes.append(f"--workers is lowered to {workers}, the most that this model can use on this device.")
    if privacy := spec.privacy:
        notes.append(format_guarantee(privacy.model_dump()))
        if not settings.finetune:
            notes.append(describe_expected_cost(privacy, len(spec.classes)))
    return notes
