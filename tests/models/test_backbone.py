"""timm backbones: input sizes, depths, adapters and offline descriptions."""

import json
from pathlib import Path

import pytest
import timm
import torch
from backbones import CONVOLUTIONAL, TRANSFORMER, write_weights
from pydantic import ValidationError
from safetensors.torch import load_file, save_file

from fedtemper import UsageError
from fedtemper.config.backbone import BackboneConfig
from fedtemper.config.image_format import ImageFormat
from fedtemper.models.backbone import BackboneClassifier
from fedtemper.models.parameter_partition import ParameterPartition, copy_network
from fedtemper.models.timm_models import load_timm_model

FORMAT = ImageFormat(channels=3, height=120, width=150)
FAMILIES = [CONVOLUTIONAL, TRANSFORMER, "test_convnext", "test_efficientnet", "test_nfnet"]


def load_backbone(architecture, finetune="none"):
    settings = write_weights(architecture)
    return load_timm_model(settings["model"], FORMAT, finetune, settings["weights"])


def build_classifier(config, weights, **changes):
    network = BackboneClassifier(config.model_copy(update=changes), 2)
    network.load_pretrained(weights)
    return network.eval()


@pytest.mark.parametrize("architecture", FAMILIES)
def test_pruned_backbone_with_adapters_gives_features_of_whole_one(architecture):
    config, weights = load_backbone(architecture)
    images = torch.rand(2, *FORMAT.shape)
    depths = range(2, config.stage_count + 1)
    expected = build_classifier(config, weights).extract_features(images, depths)
    for depth, features in zip(depths, expected, strict=True):
        pruned = build_classifier(config, weights, depth=depth, finetune="lora")
        torch.testing.assert_close(pruned.extract_features(images, [depth])[0], features)


def test_transformer_runs_at_nearest_multiple_of_its_patch_size():
    assert load_backbone(TRANSFORMER)[0].input_size == (128, 144)
    assert load_timm_model(f"timm:{TRANSFORMER}", FORMAT, None, keeps_native_size=True)[0].input_size == (
        160,
        160,
    )


@pytest.mark.parametrize("finetune", ["head", "lora"])
def test_frozen_tensors_are_not_shared_in_rounds_or_copied(finetune):
    config, weights = load_backbone(CONVOLUTIONAL, finetune)
    network = build_classifier(config, weights, depth=config.stage_count)
    partition = ParameterPartition.from_network(network)
    assert partition.shared_buffers.keys() == {"center", "scale"}
    trained_backbone = {
        name for name in partition.shared if not name.startswith("head.") and ".lora." not in name
    }
    assert trained_backbone == ({"backbone.conv1.0.weight"} if finetune == "lora" else set())
    copied = ParameterPartition.from_network(copy_network(network)).frozen
    assert all(copied[name].data_ptr() == tensor.data_ptr() for name, tensor in partition.frozen.items())


def test_repository_model_is_rebuilt_without_its_repository():
    model = timm.create_model(TRANSFORMER, depth=2)
    Path("repository").mkdir()
    save_file(model.state_dict(), "repository/model.safetensors")
    description = {
        "architecture": TRANSFORMER,
        "pretrained_cfg": model.pretrained_cfg,
        "model_args": {"depth": 2},
    }
    Path("repository/config.json").write_text(json.dumps(description))
    config, weights = load_timm_model("timm:local-dir:repository", FORMAT, "none")
    Path("repository").rename("gone")
    network = build_classifier(BackboneConfig.model_validate_json(config.model_dump_json()), weights)
    assert len(network.backbone.blocks) == config.stage_count == 2
    assert network.backbone.blocks[1].mlp.fc1.weight.equal(model.blocks[1].mlp.fc1.weight)


@pytest.mark.parametrize(
    "arguments", [{"checkpoint_path": "file"}, {"act_layer": "/etc/passwd"}, {"cfg": {"a": 1}}]
)
def test_description_cannot_name_file(arguments):
    with pytest.raises(ValidationError):
        BackboneConfig(architecture=TRANSFORMER, arguments=arguments, mean=(0,), std=(1,), input_size=(8, 8))


@pytest.mark.parametrize("fault", ["missing", "other model", "truncated", "incomplete"])
def test_unusable_weights_file_is_named(fault):
    path = Path(write_weights(CONVOLUTIONAL if fault == "other model" else TRANSFORMER)["weights"])
    if fault == "incomplete":
        save_file({name: value for name, value in load_file(path).items() if "blocks.1." not in name}, path)
    elif fault == "truncated":
        path.write_bytes(path.read_bytes()[:5000])
    elif fault == "missing":
        path.unlink()
    with pytest.raises(UsageError, match=f"--weights {path}"):
        load_timm_model(f"timm:{TRANSFORMER}", FORMAT, "none", str(path))
