"""Export to ONNX."""

import json
import warnings
from pathlib import Path

import torch

from fedtemper.errors import FedtemperError, UsageError
from fedtemper.host import silence_logger
from fedtemper.models.classifier import Classifier
from fedtemper.models.profile import create_trial_images
from fedtemper.storage import write_atomically


def export_onnx(model: Classifier, path: Path) -> None:
    """Write `model` to `path`, after checking that onnxruntime matches torch at two other batch sizes."""
    try:
        import onnxruntime
        import onnxscript  # noqa: F401 (torch's exporter needs it)
    except ImportError:
        raise UsageError('Export needs an extra: pip install ".[onnx]" in the fedtemper directory.') from None
    onnxruntime.disable_telemetry_events()
    images = create_trial_images(model.format)
    with warnings.catch_warnings(action="ignore"), silence_logger("torch.onnx"):
        try:
            program = torch.onnx.export(
                model,
                (images[:2],),
                input_names=["images"],
                output_names=["logits"],
                dynamic_shapes=({0: torch.export.Dim("batch")},),
                verbose=False,
            )
        except torch.onnx.OnnxExporterError as error:
            raise FedtemperError(
                f"Torch cannot export this model to ONNX: {error.__cause__ or error}"
            ) from None
    assert program is not None
    program.model.metadata_props.update(
        classes=json.dumps(model.classes),
        format=model.format.model_dump_json(),
        offset=json.dumps(model.offset.tolist()),
    )
    exported = program.model_proto
    for node in exported.graph.node:
        del node.metadata_props[:]  # stack traces, with this computer's paths
    content = exported.SerializeToString()
    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    for batch in (images[:1], images):
        (logits,) = session.run(None, {"images": batch.numpy()})
        if not torch.allclose(torch.from_numpy(logits), model(batch), rtol=1e-3, atol=1e-3):
            raise FedtemperError("onnxruntime's answers differ from torch's, so nothing was written.")
    with write_atomically(path) as partial:
        partial.write_bytes(content)
