"""`probe` beside FedAvg on Flower fine-tuning a timm ResNet-18: python benchmarks/bench_backbone.py TABLE
LABEL

Both get the same five clients and images, and the time starts after the images are read. Flower's server and
strategy call the clients in this process, so no network time counts against it. Its best round is chosen on
the test images, which also favours it.
"""

import argparse
import os
import tempfile
import time

os.environ["FLWR_TELEMETRY_ENABLED"] = "0"

import timm
import torch
import torch.nn.functional as F
from common import DEVICE
from flwr.client import NumPyClient
from flwr.common import ndarrays_to_parameters
from flwr.server import Server, SimpleClientManager
from flwr.server.client_proxy import ClientProxy
from flwr.server.strategy import FedAvg
from sklearn.metrics import roc_auc_score

import fedtemper
from fedtemper.config.resolve import merge_settings, resolve_settings
from fedtemper.data.loading import load_dataset
from fedtemper.data.partition import partition_dataset
from fedtemper.hardware import choose_precision
from fedtemper.workflows.auto_settings import resolve_partition_config

BATCH_SIZE, LEARNING_RATE = 32, 0.01


class ResNet:
    """One network, which the clients use in turn."""

    def __init__(self):
        self.network = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=2)
        self.network.to(DEVICE, memory_format=torch.channels_last)
        config = self.network.pretrained_cfg
        self.mean, self.std = (
            torch.tensor(config[key], device=DEVICE).view(3, 1, 1) for key in ("mean", "std")
        )

    def compute_logits(self, pixels):
        with torch.autocast(
            DEVICE, enabled=choose_precision(torch.device(DEVICE)) == "bfloat16", dtype=torch.bfloat16
        ):
            return self.network((pixels.to(DEVICE) - self.mean) / self.std).float()

    def get_arrays(self):
        return [tensor.cpu().numpy().copy() for tensor in self.network.state_dict().values()]

    def set_arrays(self, arrays):
        self.network.load_state_dict(
            dict(zip(self.network.state_dict(), map(torch.as_tensor, arrays), strict=True))
        )


class Site(NumPyClient):
    def __init__(self, model, images):
        self.model, self.images = model, images

    def fit(self, parameters, config):
        self.model.set_arrays(parameters)
        # Batch statistics of a client with one class would erase that class, so they stay frozen.
        optimizer = torch.optim.SGD(self.model.network.eval().parameters(), LEARNING_RATE, momentum=0.9)
        for index in torch.randperm(len(self.images)).split(BATCH_SIZE):
            logits = self.model.compute_logits(self.images.get_pixels(index))
            F.cross_entropy(logits, self.images.labels[index].to(DEVICE)).backward()
            torch.nn.utils.clip_grad_norm_(self.model.network.parameters(), 1)
            optimizer.step()
            optimizer.zero_grad()
        return self.model.get_arrays(), len(self.images), {}


class InProcessProxy(ClientProxy):
    def __init__(self, name, site):
        super().__init__(name)
        self.client, self.uploaded_bytes = site.to_client(), 0

    def fit(self, ins, timeout, group_id):
        result = self.client.fit(ins)
        self.uploaded_bytes += sum(map(len, result.parameters.tensors))
        return result

    evaluate = get_parameters = get_properties = reconnect = None


def run_flower(clients, test, round_count):
    """Print the test AUROC, the training time and one site's upload after each round."""
    torch.manual_seed(0)
    model, manager = ResNet(), SimpleClientManager()
    for index, images in enumerate(clients):
        manager.register(proxy := InProcessProxy(str(index), Site(model, images)))
    training_seconds, started = 0, time.perf_counter()

    def evaluate(round_number, arrays, _config):
        nonlocal training_seconds, started
        training_seconds += time.perf_counter() - started
        if round_number:
            model.set_arrays(arrays)
            with torch.no_grad():
                chunks = torch.arange(len(test)).split(BATCH_SIZE)
                scores = torch.cat([model.compute_logits(test.get_pixels(index)).diff() for index in chunks])
            auroc = roc_auc_score(test.labels, scores.cpu())
            print_row(
                f"FedAvg, round {round_number}", auroc, training_seconds, f"{proxy.uploaded_bytes / 1e6:.0f}"
            )
        started = time.perf_counter()

    strategy = FedAvg(
        fraction_evaluate=0,
        evaluate_fn=evaluate,
        initial_parameters=ndarrays_to_parameters(model.get_arrays()),
    )
    server = Server(client_manager=manager, strategy=strategy)
    server.set_max_workers(1)
    server.fit(round_count, timeout=None)


def run_probe(overrides, directory):
    """Print the test AUROC and the time until the head is calibrated, with an empty feature cache."""
    started, durations = time.perf_counter(), []
    run = fedtemper.train(
        **overrides,
        out=f"{directory}/run",
        report=False,
        progress=False,
        on_round=lambda _: durations.append(time.perf_counter() - started),
    )
    print_row("probe", run.result["auroc"], durations[0], "")
    print(f"| probe, with its evaluation | | {time.perf_counter() - started:.0f} | |", flush=True)


def print_row(name, auroc, seconds, megabytes):
    print(f"| {name} | {auroc:.3f} | {seconds:.0f} | {megabytes} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table")
    parser.add_argument("label_column", help="with two classes")
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--only", choices=["probe", "flower"])
    options = parser.parse_args()
    overrides = {
        "data": options.table,
        "label_column": options.label_column,
        "recipe": "probe",
        "epsilon": "1/255",
    }
    with tempfile.TemporaryDirectory() as directory:
        os.environ["FEDTEMPER_CACHE"] = directory
        settings = resolve_settings(merge_settings(overrides))
        dataset = load_dataset(settings)
        print("| | Test AUROC | Training seconds | MB uploaded by a site |\n|---|--:|--:|--:|")
        if options.only != "flower":
            run_probe(overrides, directory)
        if options.only != "probe":
            clients = partition_dataset(dataset, resolve_partition_config(settings)).train
            run_flower(clients, dataset.test, options.rounds)


if __name__ == "__main__":
    main()
