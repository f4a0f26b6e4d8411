"""The `dcgan` classifier with the usual DCGAN's BatchNorm, after every convolution but the first."""

from torch import nn

from fedtemper.models.dcgan import build_classifier


def build(shape, classes):
    network = build_classifier(shape, classes)
    layers = network.trunk.layers
    for index in range(2, len(layers), 2):
        layers[index] = nn.Sequential(layers[index], nn.BatchNorm2d(layers[index].out_channels))
    return network
