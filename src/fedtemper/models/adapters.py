"""Low-rank adaptation (LoRA; Hu et al., 2022) of a frozen network."""

from torch import Tensor, nn

LORA_RANK = 8


def freeze_network(network: nn.Module) -> None:
    """Freeze all tensors of `network`. Saved buffers become frozen parameters, which rounds skip."""
    network.requires_grad_(False)
    saved_names = network.state_dict().keys()
    for name, buffer in list(network.named_buffers()):
        if name in saved_names:
            owner, _, attribute = name.rpartition(".")
            setattr(network.get_submodule(owner), attribute, nn.Parameter(buffer, requires_grad=False))


def add_lora_adapters(network: nn.Module) -> None:
    """Give each linear and ungrouped convolutional layer of `network` an adapter that starts at zero.

    The first layer is made trainable instead, since it decides which pixel patterns the network responds to.
    The names of the existing tensors do not change.
    """
    first_layer, *layers = (
        layer
        for layer in network.modules()
        if isinstance(layer, nn.Linear) or (isinstance(layer, nn.Conv2d) and layer.groups == 1)
    )
    first_layer.requires_grad_(True)
    for layer in filter(_is_adaptable, layers):
        layer.add_module("lora", _build_adapter(layer))
        layer.register_forward_hook(_add_adapter_output)


def is_adapter_name(tensor_name: str) -> bool:
    return ".lora." in tensor_name


def _is_adaptable(layer: nn.Linear | nn.Conv2d) -> bool:
    """Return whether torch's own layers reproduce the output shape. A subclass may pad in its own way."""
    return isinstance(layer, nn.Linear) or type(layer) is nn.Conv2d or layer.kernel_size == (1, 1)


def _build_adapter(layer: nn.Linear | nn.Conv2d) -> nn.Sequential:
    down: nn.Linear | nn.Conv2d
    up: nn.Linear | nn.Conv2d
    if isinstance(layer, nn.Linear):
        down = nn.Linear(layer.in_features, LORA_RANK, bias=False)
        up = nn.Linear(LORA_RANK, layer.out_features, bias=False)
    else:
        geometry = {name: getattr(layer, name) for name in ("kernel_size", "stride", "padding", "dilation")}
        down = nn.Conv2d(layer.in_channels, LORA_RANK, bias=False, **geometry)
        up = nn.Conv2d(LORA_RANK, layer.out_channels, 1, bias=False)
    nn.init.kaiming_normal_(down.weight, nonlinearity="linear")
    nn.init.zeros_(up.weight)
    return nn.Sequential(down, up)


def _add_adapter_output(layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
    return output + layer.get_submodule("lora")(inputs[0])
