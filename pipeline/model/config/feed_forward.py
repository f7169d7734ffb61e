"""The shape of a layer's feed-forward part."""

from dataclasses import KW_ONLY, dataclass

from pipeline.errors import InputError
from pipeline.kernels.interface import ACTIVATIONS, MAX_EXPERTS, MAX_USED

from . import PartConfig, Shape, optional


def mlp_shapes(width: int, hidden: int, activation: str) -> dict[str, tuple[int, int]]:
    """Its matrices in the order of their use. Squared ReLU has no gate."""
    gate = {} if activation == "relu2" else {"gate": (width, hidden)}
    return gate | {"up": (width, hidden), "down": (hidden, width)}


def _mlp(
    width: int, hidden: int, activation: str, suffix: str = "", stack: Shape = ()
) -> dict[str, Shape]:
    shapes = mlp_shapes(width, hidden, activation).items()
    return {f"ffn_{name}{suffix}.weight": (*stack, *shape) for name, shape in shapes}


def _require(what: str, name: str, *known: str) -> None:
    if name not in known:
        raise InputError(f"The model has the unknown {what} {name!r}.")


@dataclass(frozen=True)
class MlpConfig(PartConfig):
    """The shape of a dense MLP."""

    width: int
    _: KW_ONLY
    activation: str = "silu"
    post_norm: bool = False  # of the output, before it joins the residual stream
    residual_scale: float = 1.0  # unused with a post-norm
    clamp: float = optional(0.0)

    def __post_init__(self) -> None:
        _require("activation", self.activation, "silu", "gelu_tanh", "relu2", "clamped_silu")

    def tensors(self, hidden: int) -> dict[str, Shape]:
        norms = ["ffn_norm.weight", *(["post_ffw_norm.weight"] if self.post_norm else [])]
        return dict.fromkeys(norms, (hidden,)) | _mlp(self.width, hidden, self.activation)

    def inner(self, hidden: int) -> int:
        return self.width


@dataclass(frozen=True)
class ExpertsConfig(PartConfig):
    """Routed experts, and perhaps a shared one that every token uses."""

    count: int
    used: int
    width: int
    _: KW_ONLY
    scoring: str = "softmax"  # this and the next five are as in the ops' Routing
    normalise: bool = True
    scale: float = 1.0
    groups: int = 1
    groups_used: int = 1
    choice_bias: bool = False
    router_bias: bool = False
    biases: bool = False  # in the routed experts
    activation: str = "silu"
    clamp: float = 7.0
    shared_width: int = 0
    shared_gate: bool = False  # the shared expert is weighed by the sigmoid of a logit of its own
    residual_scale: float = 1.0
    latent: int = optional(0)  # if not 0, the routed experts work on a projection of this width
    # As in Gemma 4: the router, the routed experts and the shared one each have a norm before
    # them, the last two and their sum have one after, and each expert has a scale.
    own_norms: bool = optional(False)
    by_token: int = optional(0)  # if not 0, the rows of a table that names each token's experts

    def __post_init__(self) -> None:
        _require("activation", self.activation, *ACTIVATIONS)
        _require("scoring of experts", self.scoring, "softmax", "sigmoid", "root_softplus")
        if self.count > MAX_EXPERTS or max(self.used, self.groups) > MAX_USED:
            raise InputError(
                f"The model uses {self.used} of {self.count} experts, in {self.groups} groups. "
                f"The limits are {MAX_USED} of {MAX_EXPERTS}, in {MAX_USED}."
            )
        if (
            not 0 < self.groups_used <= self.groups
            or self.count % self.groups
            or not 0 < self.used <= self.count // self.groups * self.groups_used
        ):
            raise InputError(
                f"The model's routing is impossible: {self.used} of {self.count} experts, from "
                f"{self.groups_used} of {self.groups} groups. Download it again."
            )

    def tensors(self, hidden: int) -> dict[str, Shape]:
        experts = _mlp(self.width, self.latent or hidden, self.activation, "_exps", (self.count,))
        shapes = {
            "ffn_norm.weight": (hidden,),
            "ffn_gate_inp.weight": (self.count, hidden),
        } | experts
        if self.router_bias:
            shapes["ffn_gate_inp.bias"] = (self.count,)
        if self.choice_bias:
            shapes["exp_probs_b.bias"] = (self.count,)
        if self.by_token:
            shapes["ffn_token_experts"] = self.by_token, self.used
        if self.biases:
            shapes |= {
                name.replace(".weight", ".bias"): shape[:2] for name, shape in experts.items()
            }
        if self.shared_width:
            shapes |= _mlp(self.shared_width, hidden, self.activation, "_shexp")
        if self.shared_gate:
            shapes["ffn_gate_inp_shexp.weight"] = (1, hidden)
        if self.latent:
            shapes["ffn_latent_down.weight"] = self.latent, hidden
            shapes["ffn_latent_up.weight"] = hidden, self.latent
        if self.own_norms:
            norms = "pre_ffw_norm_2", "post_ffw_norm_1", "post_ffw_norm_2", "post_ffw_norm"
            shapes |= {f"{name}.weight": (hidden,) for name in norms}
            shapes |= {"ffn_gate_inp.scale": (hidden,), "ffn_expert_scales": (self.count,)}
        return shapes

    def inner(self, hidden: int) -> int:
        return self.used * self.width + self.shared_width

    @property
    def needs_ids(self) -> bool:
        return bool(self.by_token)

    @property
    def is_possible(self) -> bool:
        return not self.own_norms or (self.shared_width > 0 and not self.latent)
