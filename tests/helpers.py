import json
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import pydicom
import torch
from PIL import Image
from torch import nn

import fedtemper
from fedtemper.config.arguments import separate_objects
from fedtemper.config.image_format import ImageFormat
from fedtemper.config.resolve import merge_settings, resolve_settings, validate_settings
from fedtemper.config.settings import DataSettings, Settings, SiteSettings
from fedtemper.config.types import OBJECT
from fedtemper.data.dataset import Images
from fedtemper.data.loading import load_dataset
from fedtemper.deploy.coordinator import serve
from fedtemper.deploy.coordinator.dispatcher import RequestDispatcher, WaitPolicy
from fedtemper.deploy.protocol import REQUESTS, Message
from fedtemper.deploy.site.handler import SiteHandler
from fedtemper.engines.local import LocalEngine
from fedtemper.evaluation.per_sample import PerSampleResults
from fedtemper.federation.algorithms import load_algorithm_class
from fedtemper.federation.client import Client, ClientData
from fedtemper.federation.planning import Planner
from fedtemper.methods.base import load_method_class
from fedtemper.methods.margin import Temper
from fedtemper.models.profile import profile_model
from fedtemper.privacy.summand import WIDE_WORD_BYTES, Summand
from fedtemper.progress import SILENT
from fedtemper.workflows.auto_settings import choose_server_rate
from fedtemper.workflows.experiment import Experiment
from fedtemper.workflows.spec import build_spec

QUICK = {"model": "tempernet-small", "rounds": 2, "samples": 30, "attacks": "pgd", "progress": False}
QUICK |= {"report": False}
FORMAT = ImageFormat(channels=1, height=8, width=8)


def load_test_data(data, **settings):
    if isinstance(data, tuple | dict | torch.utils.data.Dataset):
        return load_dataset(validate_settings(DataSettings, {"data": OBJECT, **settings}), data)
    return load_dataset(validate_settings(DataSettings, merge_settings({"data": data, **settings})))


def make_random_image(index, size=(8, 8)):
    return np.random.default_rng(index).integers(0, 256, size, dtype=np.uint8)


def save_image(path, pixels, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path, **options)


def list_contents(dataset):
    """Every (class, pixels) pair, whatever the order and the split."""
    images = dataset.get_all_images()
    names = [dataset.classes[label] for label in images.labels]
    return sorted(zip(names, (image.numpy().tobytes() for image in images.get_stored()), strict=True))


def make_images(labels, seed=0):
    return Images.from_store(
        torch.from_numpy(make_random_image(seed, (len(labels), 8, 8, 1))), torch.tensor(labels)
    )


def make_linear_model(classes=3):
    torch.manual_seed(0)
    return nn.Sequential(nn.Flatten(), nn.Linear(64, classes))


def make_batch_norm_model(classes=3):
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Conv2d(1, 4, 8), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(4, classes)
    )


def flatten_parameters(network):
    return nn.utils.parameters_to_vector(network.parameters()).detach()


def make_spec(**overrides):
    """With plain choices for what is left open, and no data to make them from."""
    values = dict(resolve_settings(overrides))
    is_local = load_algorithm_class(values["aggregator"]).trains_locally
    values["server_optimizer"] = values["server_optimizer"] or "sgd"
    plain = {
        "logit_scale": load_method_class(values["method"]).default_logit_scale,
        "views": 1,
        "shift_fill": "black",
        "secure_sum": False,
        "tolerate": 0,
        "class_balance": 0,
        "compile": False,
    }
    plain |= {
        "server_rate": choose_server_rate(values["server_optimizer"], is_local, False),
        "server_decay": 0,
    }
    plain |= {"round_images": 10_000, "pretrained": False, "workers": 1, "threads": 1, "eval_every": 1}
    values |= {name: value for name, value in plain.items() if values[name] is None}
    values |= {"device": "cpu", "precision": overrides.get("precision", "float32")}
    return build_spec(Settings.model_construct(**values), ("0", "1", "2"), FORMAT, channels_last=True)


def make_planner(sizes, **overrides):
    spec = make_spec(**overrides)
    return Planner(
        spec.schedule, spec.threat, load_algorithm_class(spec.client.aggregator)(spec.client), sizes
    )


def make_method(name, **overrides):
    return load_method_class(name)(make_spec(method=name, **overrides).method)


class Federation:
    """The round loop on toy clients of three classes, without a run directory."""

    def __init__(self, network, clients, **overrides):
        given = {"recipe": "fedavg", "weight_decay": 0, "attack_steps": 0, "augment": "none", "rounds": 1}
        spec = make_spec(**given | overrides)
        self.experiment = Experiment(
            spec, network, profile_model(network, FORMAT, 3), load_method_class(spec.method.method)
        )
        data = [local if isinstance(local, ClientData) else ClientData(local) for local in clients]
        self.clients = [Client(local, self.experiment.algorithm) for local in data]
        self.engine = LocalEngine(self.clients, self.experiment.create_trainer, spec.runtime)
        self.model = self.experiment.create_trainer()
        self.server = self.experiment.create_server(self.model.flat, self.engine.sizes)
        self.start = self.server.create_initial_state(self.model.flat.copy_weights())

    def run(self):
        with closing(self.engine):
            self.states = [state for state, _ in self.server.run_rounds(self.start, self.engine)]
        self.model.flat.load(self.states[-1].broadcast)
        return self.states[-1].broadcast


class FixedPerturbation(Temper):
    def attack(self, model, batch):
        return 0.95 * batch.images


class SecondOrder(Temper):
    def attack(self, model, batch):
        images = batch.images.clone().requires_grad_()
        (slope,) = torch.autograd.grad(model(images).square().sum(), images, create_graph=True)
        (curvature,) = torch.autograd.grad(slope.square().sum(), images)
        return (batch.images + batch.epsilon * curvature.sign()).clamp(0, 1)


class NoRandomStart(Temper):
    def draw_noise(self, images, generator):
        return torch.zeros_like(images)


def make_smooth_image(index, side=48):
    """Smooth, as a scan is, so that it survives rescaling."""
    return np.asarray(Image.fromarray(make_random_image(index, (6, 6))).resize((side, side), Image.BICUBIC))


def make_dicom(pixels, bits=12, look="MONOCHROME2", **tags):
    scan = pydicom.Dataset()
    scan.SOPClassUID = pydicom.uid.SecondaryCaptureImageStorage
    scan.set_pixel_data(pixels, look, bits)
    for name, value in tags.items():
        setattr(scan, name, value)
    return scan


def save_dicom(path, scan):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    scan.save_as(path, enforce_file_format=True)


def list_rows(data, **settings):
    return fedtemper.inspect(data, list=True, progress=False, **settings)["list"]


def write_study(patients=range(24)):
    """study/labels.csv. Every sixth patient has six images, and the others one."""
    rows = ["file,label,patient"]
    for patient in patients:
        for n in range(1 if patient % 6 else 6):
            save_image(Path(f"study/{patient}-{n}.png"), make_random_image(100 * patient + n))
            rows.append(f"{patient}-{n}.png,{patient // 6 % 3},P{patient}")
    Path("study/labels.csv").write_text("\n".join(rows))
    return "study/labels.csv"


def write_bounding_box_manifest():
    """boxes/labels.csv: two eyes of 40 patients, with three rows for each positive image."""
    rows = ["file,label,site"]
    for index in range(80):
        name, is_positive = f"{index // 2}_{('left', 'right')[index % 2]}.png", index % 4 < 2
        save_image(Path("boxes", name), make_random_image(index))
        site = ("Site 1", "Site1")[index < 40]
        rows += [f"{name},cancer,{site}"] * 3 if is_positive else [f"{name},healthy control,{site}"]
    Path("boxes/labels.csv").write_text("\n".join(rows))
    return "boxes/labels.csv"


def make_counts(results, labels, attacked=None, classes=2):
    """For a model that gives these answers, and that no attack moves."""
    sample = torch.arange(len(labels)) if attacked is None else attacked
    logits = nn.functional.one_hot(results, classes).float()
    robust_mask = {"worst": (results == labels)[sample]}
    return PerSampleResults(make_images(labels.tolist()), logits, sample, robust_mask).to_counts(
        is_final=False
    )


class InProcessTransport:
    """Carries messages to site handlers in this process, as JSON and bytes, and keeps what it carried.

    `tamper(site, request, reply)` may change a reply, or hold it back by returning None.
    """

    def __init__(self, handlers, tamper=lambda site, request, reply: reply):
        self.handlers, self.tamper, self.transcript, self._replies = handlers, tamper, [], {}

    def list_invited_sites(self):
        return list(self.handlers)

    def get_connections(self):
        return dict.fromkeys(self.handlers, 1)

    def send(self, messages, connections):
        sent = {}
        for site, message in messages.items():
            request = REQUESTS[message.kind](**json.loads(json.dumps(message.body)))
            tensors = {name: tensor.clone() for name, tensor in message.payload.tensors.items()}
            is_notice = message.kind == "notice"
            reply = Message("answer") if is_notice else self.handlers[site].handle_request(request, tensors)
            reply = replace(reply, body=json.loads(json.dumps(reply.body)))
            self.transcript.append((site, message, reply))
            sent[str(len(self.transcript))] = site
            self._replies[str(len(self.transcript))] = self.tamper(site, request, reply)
        return sent

    def collect(self, ids):
        return {item: self._replies.pop(item) for item in ids if self._replies[item]}


def read_summand(reply):
    tensors = reply.payload.tensors
    return Summand.from_tensors(
        tensors, len(tensors["words"]), len(tensors["tallies"]) // WIDE_WORD_BYTES - 1
    )


def make_site_handler(data, out="site", name=None, **settings):
    name = name or out.rpartition("-")[2]
    overrides, data, code = separate_objects(
        {"data": data, "threads": 1, "identity": f"{name}.identity", **settings}
    )
    Path(out).mkdir(parents=True, exist_ok=True)
    local = validate_settings(SiteSettings, overrides)
    return SiteHandler(name, local, data, code.with_named_code(overrides), fedtemper.Run(out), SILENT)


def deploy(transport, out="run", policy=None, **settings):
    """`coordinator serve`, without a network."""
    overrides, _, code = separate_objects({"threads": 1, "workers": 1, **settings})
    run = fedtemper.Run(out)
    run.path.mkdir(exist_ok=True)
    requested = serve.resolve_serve_settings(overrides, run)
    serve.serve(run, requested, code, RequestDispatcher(transport, SILENT), policy or WaitPolicy())
    return run
