"""The model and the method at a site. Code comes from its operator alone, and weights need no download."""

from dataclasses import replace
from pathlib import Path

from fedtemper.config.arguments import UserCode
from fedtemper.config.backbone import is_timm_name
from fedtemper.config.recipes import METHODS, MODEL_NAMES
from fedtemper.config.resolved import RuntimeConfig
from fedtemper.deploy.protocol import RequestRejectedError, RunAgreement
from fedtemper.deploy.site.backbone_store import BackboneStore
from fedtemper.errors import UsageError
from fedtemper.federation.estimator import MIN_IMAGE_COUNT
from fedtemper.methods.base import load_method_class
from fedtemper.models.backbone import BackboneClassifier
from fedtemper.models.batch_norm import replace_with_group_norm
from fedtemper.models.build import build_network, compute_model_digest
from fedtemper.models.profile import profile_model, verify_profile, with_layout
from fedtemper.storage import exists
from fedtemper.tensors import read_tensors
from fedtemper.workflows.experiment import Experiment


def resolve_site_code(site_code: UserCode, model: str, method: str) -> UserCode:
    """Return the operator's `site_code`, or else the coordinator's `model` and `method` if those are built
    in.
    """
    model_names = (model,) if is_timm_name(model) else MODEL_NAMES  # timm's are built from a `BackboneConfig`
    for setting, requested, built_in in (("model", model, model_names), ("method", method, METHODS)):
        if getattr(site_code, setting) is None and requested not in built_in:
            raise RequestRejectedError(
                "model",
                f"The coordinator trains a custom {setting}, {requested!r}. A site runs only "
                f"code that its operator names: if you trust it, join again with --{setting}.",
            )
    if site_code.method is not None and method in METHODS and site_code.method != method:
        raise RequestRejectedError(
            "model", f"The coordinator trains with --method {method}. Leave yours out."
        )
    return replace(
        site_code,
        model=model if site_code.model is None else site_code.model,
        method=site_code.method or method,
    )


def create_site_experiment(
    agreement: RunAgreement,
    site_code: UserCode,
    runtime: RuntimeConfig,
    frozen_file: Path,
    backbone_store: BackboneStore,
) -> Experiment:
    """Build the agreed experiment on this machine. `frozen_file` has the weights that rounds do not send."""
    spec = agreement.spec
    code = resolve_site_code(site_code, spec.model.model, spec.method.method)
    if is_timm_name(code.model) and not (spec.backbone and code.model == spec.model.model):
        raise RequestRejectedError(
            "model", f"The coordinator trains {spec.model.model!r}. Leave --model out."
        )
    source = spec.backbone if spec.backbone and is_timm_name(code.model) else code.model
    network = build_network(source, spec.format, len(spec.classes), spec.model.seed)
    profile = verify_profile(
        runtime.device, profile_model(network, spec.format, len(spec.classes)), network, spec.format
    )
    if spec.model.batch_norm == "group":
        replace_with_group_norm(network)
    mismatch_error = RequestRejectedError(
        "model", "This model differs from the coordinator's in its layers, or in which are frozen."
    )
    pretrained_weights = backbone_store.load_weights() if isinstance(network, BackboneClassifier) else {}
    try:
        if isinstance(network, BackboneClassifier):
            network.load_pretrained(pretrained_weights)
        network.load_state_dict(read_tensors(frozen_file)[0] if exists(frozen_file) else {}, strict=False)
        profile = with_layout(profile, spec.channels_last)
    except RuntimeError:
        raise mismatch_error from None
    except UsageError as error:
        raise RequestRejectedError("model", str(error)) from None
    if compute_model_digest(network, spec.channels_last) != agreement.model_digest:
        raise mismatch_error
    samples = spec.evaluation.samples
    floor = {} if spec.schedule.secure_sum else {"samples": max(MIN_IMAGE_COUNT, samples)}
    spec = spec.model_copy(
        update={"runtime": runtime, "evaluation": spec.evaluation.model_copy(update=floor)}
    )
    return Experiment(spec, network, profile, load_method_class(code.method))
