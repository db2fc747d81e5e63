"""Moves a model's expert weights from the device to the host."""

from kvlab.errors import KvlabError
from kvlab.model.decoder import Decoder
from kvlab.model.moe.experts import MixtureOfExperts
from kvlab.model.moe.host_experts import KERNELS, HostExperts, Store
from kvlab.model.weights import named_arrays

NO_MESH = "The expert cache runs on one device. Leave out --mesh, or use its expert axis instead."


def mixtures(model: Decoder) -> dict[int, MixtureOfExperts]:
    """Returns the mixture-of-experts layers by layer index, or raises if the model is dense."""
    mlps = enumerate(block.mlp for block in model.blocks)
    if not (found := {index: x for index, x in mlps if isinstance(x, MixtureOfExperts)}):
        raise KvlabError(
            "This model is dense: it has no experts to cache or routes to predict. Leave out "
            "--expert-slots, or use a mixture of experts."
        )
    return found


def expert_names(model: Decoder) -> set[str]:
    return {f"blocks.{index}.mlp.experts.{name}" for index in mixtures(model) for name in KERNELS}


def move_experts_to_host(model: Decoder) -> Decoder:
    """Moves the experts' weights from the device to host memory, and returns the same model.

    It changes the model in place, a layer at a time, so only one layer's experts are ever in both.
    """
    for mixture in mixtures(model).values():
        mixture.experts = HostExperts(Store(named_arrays(mixture.experts)))
    return model
