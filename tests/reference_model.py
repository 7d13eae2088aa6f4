"""The decoder in plain PyTorch, over gptmesh's weight names. It shares no code with the product.

`tests/interop/test_hf_import.py` and `test_hf_export.py` hold it to transformers.
"""

import functools
import math

import torch
from torch.nn import functional as F

ACTIVATIONS = {
    "gelu": functools.partial(F.gelu, approximate="tanh"),
    "gelu_exact": F.gelu,
    "quick_gelu": lambda x: F.silu(1.702 * x) / 1.702,
    "relu": F.relu,
    "relu6": F.relu6,
    "squared_relu": lambda x: F.relu(x) ** 2,
    "leaky_relu": functools.partial(F.leaky_relu, negative_slope=0.2),
    "silu": F.silu,
    "swish": F.silu,
    "hard_swish": F.hardswish,
    "mish": F.mish,
    "elu": F.elu,
    "celu": F.celu,
    "selu": F.selu,
    "sigmoid": torch.sigmoid,
    "log_sigmoid": F.logsigmoid,
    "hard_sigmoid": F.hardsigmoid,
    "tanh": torch.tanh,
    "hard_tanh": F.hardtanh,
    "tanh_shrink": F.tanhshrink,
    "lisht": lambda x: x * torch.tanh(x),
    "softplus": F.softplus,
    "softsign": F.softsign,
    "sin": torch.sin,
    "cos": torch.cos,
    "snake": lambda x: x + (1 - torch.cos(2 * x)) / 2,
    "arcsinh": torch.asinh,
    "abs": torch.abs,
    "identity": lambda x: x,
    "id": lambda x: x,
    "tanhshrink": F.tanhshrink,
    "lrelu020": lambda x: F.leaky_relu(x, 0.2),
    "lrelu001": F.leaky_relu,
}


class Reference:
    """One forward pass. `balancing_loss` is summed over layers and averaged over rows."""

    def __init__(self, config, weights, tokens):
        self.config, self.weights = config, weights
        self.tokens = torch.as_tensor(tokens).long()
        self.positions = torch.arange(self.tokens.shape[1])
        self.activation = ACTIVATIONS[config.activation_function]
        self.balancing_loss = 0.0
        self.newest_kv = {}  # Of each kind of layer.

    def bias(self, name):
        return self.weights.get(name, 0.0)

    def norm(self, x, name):
        config, width = self.config, x.shape[-1:]
        if config.rezero:
            return x
        unit = (F.rms_norm if config.rms_norm else F.layer_norm)(x, width, eps=config.norm_epsilon)
        return unit * self.weights[f"{name}/g"] + self.bias(f"{name}/b")

    def dense(self, x, name, n_in=1):
        return torch.tensordot(x, self.weights[f"{name}/kernel"], n_in) + self.bias(f"{name}/bias")

    def heads(self, x, name, part):
        config, x = self.config, self.dense(x, f"{name}/{part}")
        width = x.shape[-1]
        if config.qk_norm and part != "v":
            gain = self.weights[f"{name}/{part}_norm/g"]
            groups = x.reshape(*x.shape[:2], -1, len(gain))
            x = F.rms_norm(groups, [len(gain)], gain, config.norm_epsilon).reshape(x.shape)
        if config.v_norm and part == "v":
            x = F.rms_norm(x, [width], eps=config.norm_epsilon)
        if config.rotary_emb and part != "v" and self.layer not in config.no_rotary_layers:
            width = int(width * config.rotary_fraction)
            is_local = config.layer_attention[self.layer] == "local"
            base = (is_local and config.rotary_base_local) or config.rotary_base
            rates = base ** -(torch.arange(width // 2, dtype=x.dtype) * 2 / width)
            turns = torch.exp(1j * self.positions[:, None, None] * rates)
            turned = torch.complex(*x[..., :width].chunk(2, -1)) * turns
            x = torch.cat([turned.real, turned.imag, x[..., width:]], -1)
        return x.repeat_interleave(config.n_head // x.shape[2], 2)

    def hidden_keys(self, kind):
        config, distance = self.config, self.positions[:, None] - self.positions
        hidden = torch.zeros_like(distance).bool() if config.mlm_training else distance < 0
        if kind == "local":
            hidden = hidden | (distance.abs() >= config.local_attention_radius)
        if config.mask_documents:
            document = (self.tokens == config.eos_id).cumsum(1)
            hidden = hidden | (document[:, None, :, None] != document[:, None, None, :])
        return hidden

    def softmax_attention(self, q, k, v, name, kind):
        config = self.config
        if config.scale_attention:
            q = q * (config.attention_scale or 1 / math.sqrt(q.shape[-1]))
        scores = torch.einsum("bshf,bmhf->bhsm", q, k)
        if cap := config.attention_soft_cap:
            scores = cap * torch.tanh(scores / cap)
        scores = scores.masked_fill(self.hidden_keys(kind), -math.inf)
        if config.num_mem_kv:
            mem_k, mem_v = (self.weights[f"{name}/mem_{part}"] for part in "kv")
            mem_k, mem_v = (x.repeat_interleave(config.n_head // len(x), 0) for x in (mem_k, mem_v))
            scores = torch.cat([scores, torch.einsum("bshf,hmf->bhsm", q, mem_k)], -1)
            v = torch.cat([v, mem_v.transpose(0, 1).expand(len(v), -1, -1, -1)], 1)
        return torch.einsum("bhsm,bmhf->bshf", scores.softmax(-1), v)

    def linear_attention(self, q, k, v):
        hidden = self.hidden_keys("linear").reshape(-1, len(self.positions), len(self.positions))
        weights = k[:, None].masked_fill(hidden[..., None, None], -math.inf).softmax(2)
        return torch.einsum("bshf,bsmhf,bmhg->bshg", q.softmax(-1), weights, v)

    def attention(self, x, name, kind):
        if self.layer < self.config.n_layer - self.config.kv_shared_layers:
            self.newest_kv[kind] = [self.heads(x, name, part) for part in "kv"]
        heads = self.heads(x, name, "q"), *self.newest_kv[kind]
        if kind == "linear":
            y = self.linear_attention(*heads)
        else:
            y = self.softmax_attention(*heads, name, kind)
        if self.config.attention_gate:
            y = y * self.dense(x, f"{name}/gate").sigmoid().reshape(*y.shape[:3], -1)
        return self.dense(y, f"{name}/o", 2)

    def mlp(self, x, name):
        hidden = self.dense(x, f"{name}/c_fc")
        if self.config.mlp_glu:
            hidden = hidden * self.activation(self.dense(x, f"{name}/c_gate"))
        else:
            hidden = self.activation(hidden)
        return self.dense(hidden, f"{name}/c_proj")

    def experts(self, x, name):
        probabilities = (x @ self.weights[f"{name}/router"]).softmax(-1)
        n_experts, settings = probabilities.shape[-1], self.config.moe_params
        gates, chosen = probabilities.topk(settings.moe_top_k)
        load = F.one_hot(chosen[..., 0], n_experts).to(x.dtype).mean(1)
        self.balancing_loss += n_experts * (load * probabilities.mean(1)).sum(-1).mean()
        hidden = torch.einsum("bse,xeh->bsxh", x, self.weights[f"{name}/w_in"])
        if settings.moe_glu:
            gate = torch.einsum("bse,xeh->bsxh", x, self.weights[f"{name}/w_gate"])
            hidden = hidden * self.activation(gate)
        else:
            hidden = self.activation(hidden)
        every = torch.einsum("bsxh,xhe->bsxe", hidden, self.weights[f"{name}/w_out"])
        picked = every.take_along_dim(chosen[..., None], 2)
        if settings.moe_normalize:
            gates = gates / gates.sum(-1, keepdim=True)
        return (picked * gates[..., None]).sum(2)

    def branch(self, x, block, norm, part, kind):
        name, placement = f"{block}/{part}", self.config.norm_placement
        x = x if placement == "output" else self.norm(x, f"{block}/{norm}")
        if part == "attn":
            y = self.attention(x, name, kind)
        else:
            y = self.experts(x, name) if part == "moe" else self.mlp(x, name)
        y = y if placement == "input" else self.norm(y, f"{block}/{norm}_out")
        y = y / 2 if self.config.macaron and part != "attn" else y
        return y * self.weights.get(f"{name}/gain", 1.0) * self.config.residual_multiplier

    def per_layer_branch(self, x, block, embedded):
        config, width = self.config, self.config.per_layer_embd
        projected = self.dense(embedded, "ple_in")[:, :, self.layer] / math.sqrt(config.n_embd)
        projected = F.rms_norm(projected, [width], self.weights["ple_norm/g"], config.norm_epsilon)
        row = self.weights["wte_layers"][self.tokens].split(width, -1)[self.layer]
        own = (projected + row * math.sqrt(width)) / math.sqrt(2)
        hidden = self.activation(self.dense(x, f"{block}/ple/ple_gate")) * own
        return self.norm(self.dense(hidden, f"{block}/ple/ple_out"), f"{block}/norm_3_out")

    def embedding(self):
        config, weights = self.config, self.weights
        x = weights["wte"][self.tokens] * config.n_embd ** (0.5 * config.scale_embedding)
        x = x * config.embedding_multiplier
        if config.axial_pos_emb:
            grid = (weights["wpe_rows"][:, None] + weights["wpe_columns"]) / 2
            return x + grid.flatten(0, 1)[self.positions]
        return x if config.rotary_emb else x + weights["wpe"][self.positions]

    def logits(self):
        config = self.config
        streams = [self.embedding()] * (2 if config.reversible else 1)
        for index, kind in enumerate(config.layer_attention):
            block = f"h{0 if config.share_parameters else index}"
            parts = [("norm_0", "mlp_macaron")] * config.macaron
            parts += [("norm_1", "attn")] * (kind != "none")
            parts += [("norm_2", "moe" if index in config.moe_layers else "mlp")]
            self.layer = index
            for group in [parts] if config.parallel_block else [[part] for part in parts]:
                change = sum(self.branch(streams[-1], block, *part, kind) for part in group)
                streams = [*streams[1:], streams[0] + change]
            if config.per_layer_embd:
                streams = [streams[0] + self.per_layer_branch(streams[0], block, self.embedding())]
            streams = [x * self.weights.get(f"{block}/scale", 1.0) for x in streams]
        x = self.norm(sum(streams) / len(streams), "ln_f") / config.logit_divisor
        logits = x @ self.weights["head" if config.no_weight_tie else "wte"].T
        cap = config.logit_soft_cap
        return cap * torch.tanh(logits / cap) if cap else logits


def reference_logits(config, weights: dict[str, torch.Tensor], tokens) -> torch.Tensor:
    """[batch, sequence] ids to [batch, sequence, vocab] logits, in the weights' dtype."""
    return Reference(config, weights, tokens).logits()


def entmax(logits, alpha=1.3):
    """By bisection."""
    scaled = (logits - logits.amax(-1, keepdim=True)).detach() * (alpha - 1)
    low, high = torch.full_like(scaled[..., :1], -1), torch.zeros_like(scaled[..., :1])
    for _ in range(60):
        middle = (low + high) / 2
        probabilities = (scaled - middle).clamp(min=0) ** (1 / (alpha - 1))
        too_much = probabilities.sum(-1, keepdim=True) > 1
        low, high = middle.where(too_much, low), high.where(too_much, middle)
    return probabilities


def reference_loss(config, weights, tokens, labels):
    """The loss that is reported, and all that training minimizes."""
    model, scored = Reference(config, weights, tokens), labels >= 0
    logits, targets = model.logits()[scored], torch.tensor(labels[scored]).long()
    if config.entmax_loss:
        p, alpha = entmax(logits), 1.3
        entropy = (1 - (p**alpha).sum(-1)) / (alpha * (alpha - 1))
        loss = (((p - F.one_hot(targets, p.shape[-1])) * logits).sum(-1) + entropy).mean()
    else:
        loss = F.cross_entropy(logits, targets)
    z_loss = config.z_loss * logits.logsumexp(-1).square().mean()
    return loss, loss + z_loss + config.moe_params.moe_loss_coef * model.balancing_loss


def reference_gradients(config, arrays, features, labels):
    """The loss and its gradients, by autograd in float64."""
    leaves = {
        k: torch.tensor(v, dtype=torch.float64, requires_grad=True) for k, v in arrays.items()
    }
    loss, objective = reference_loss(config, adapted(config, leaves), features["tokens"], labels)
    objective.backward()
    trained = [x for x in leaves if not config.lora_rank or "/lora_" in x or "_change" in x]
    return loss.item(), {x: leaves[x].grad.numpy() for x in trained if not x.endswith("/scale")}


def adapted(config, leaves):
    """The weights with their adapters, and any changes to the token tables, added."""
    weights = dict(leaves)
    ids = torch.tensor(range(config.n_vocab) if config.train_embeddings else config.lora_token_ids)
    for name in [name.removesuffix("_change") for name in leaves if name.endswith("_change")]:
        weights[name] = leaves[name].index_add(0, ids, leaves[f"{name}_change"])
    for name in [name.removesuffix("/lora_a") for name in leaves if name.endswith("/lora_a")]:
        change = torch.tensordot(leaves[f"{name}/lora_a"], leaves[f"{name}/lora_b"], 1)
        weights[f"{name}/kernel"] = (
            leaves[f"{name}/kernel"] + change * config.lora_alpha / config.lora_rank
        )
    return weights
