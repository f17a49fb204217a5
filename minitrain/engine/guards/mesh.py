"""Refuse a mesh that does not fit the ranks or the model, and name those that do. Warn of one that saves little."""

from collections import Counter

from minitrain import nn
from minitrain.engine.grouping import ChainLink, chain_of
from minitrain.engine.guards.layers import guarded
from minitrain.engine.options import CommonOptions
from minitrain.engine.placement import fitting_meshes, most_stages
from minitrain.engine.splitting import head_counts
from minitrain.engine.token_blocks import given_whole_window
from minitrain.errors import UsageError, warn
from minitrain.meter.formulas import SHARDED
from minitrain.nn.experts import expert_parameters, mixtures_in
from minitrain.nn.layer import walk
from minitrain.nn.lora import LoRA

_WORTH_CUTTING = 1 << 17  # Parameters. Below this, a unit's buffers are too small to matter.


def require_fit(model: nn.Layer, ranks: int, options: CommonOptions, stages: int) -> None:
    """Refuse a --tp-size, --pp-size or --slices that does not fit. `stages` is how many the schedule has."""
    tp_size, pp_size, slices = options.tp_size, options.pp_size, options.slice_count
    if tp_size == pp_size == slices == 1:
        return
    most, heads = most_stages(model, options.bucket_elements, options.exact), sorted(head_counts(model))
    if ranks % (tp_size * pp_size):
        cause = f"--tp-size {tp_size} × --pp-size {pp_size} needs a multiple of {tp_size * pp_size} ranks from mpirun"
    elif uneven := [count for count in heads if count % tp_size]:
        cause = f"--tp-size {tp_size} does not divide the model's {uneven[0]} heads"
    elif stages > most:
        cause = f"the model's layers make at most {most} pipeline stage(s), not {stages}"
        if most < most_stages(model, options.bucket_elements, exact=False):
            cause += (
                ", since an exact run keeps a unit's tied weights together; a lower --bucket-size parts them"
            )
    elif slices % tp_size or any(count % slices for count in heads):
        of_heads = f" that divides the {heads[0]} heads" if heads else ""
        raise UsageError(f"--slices must be a multiple of --tp-size {tp_size}{of_heads}, not {slices}")
    else:
        return
    meshes = ", ".join(
        f"{t} × {p}" for t, p in fitting_meshes(model, ranks, max(most * pp_size // stages, 1))
    )
    raise UsageError(f"{cause}. On {ranks} rank(s), --tp-size × --pp-size can be {meshes}")


def require_context_fit(model: nn.Layer, ranks: int, options: CommonOptions) -> None:
    """For tensor and pipeline sizes that fit."""
    if options.block_count == 1:
        return
    if not any(isinstance(each, nn.CausalAttention | nn.Embedding) for each in model.named_layers().values()):
        raise UsageError(
            "--cp-size and --context-blocks split windows of tokens, but this model has no embedding and no attention"
        )
    others = options.tp_size * options.pp_size
    if ranks % (others * options.cp_size):
        left = ranks // others
        sizes = ", ".join(str(size) for size in range(1, left + 1) if left % size == 0)
        beside = f" with --tp-size {options.tp_size} and --pp-size {options.pp_size}" if others > 1 else ""
        raise UsageError(
            f"--cp-size {options.cp_size}{beside} needs a multiple of {others * options.cp_size} ranks from "
            f"mpirun. On {ranks} rank(s), --cp-size can be {sizes}"
        )


def require_expert_fit(model: nn.Layer, ranks: int, options: CommonOptions) -> None:
    """For tensor, pipeline and context sizes that fit."""
    mixtures, size = mixtures_in(model), options.ep_size
    if size > 1 and not mixtures:
        raise UsageError("--ep-size shares out experts, but this model has none; give --experts")
    found = [member for _, member in walk(model, every_name=True)] if mixtures else []
    uses = Counter(map(id, found))
    # A LoRA gives its base's parameters a second name, which is no tie.
    uses.subtract(id(p) for each in found if isinstance(each, LoRA) for p in (each.weight, each.bias))
    for mixture in mixtures:
        if mixture.experts.named_buffers() or any(uses[id(p)] > 1 for p in expert_parameters(mixture)):
            raise UsageError(
                f"the experts of {mixture.name} must have no running averages and no tied weights"
            )
    replicas = ranks // (options.tp_size * options.pp_size * options.cp_size)
    counts = sorted({mixture.count for mixture in mixtures})
    sizes = [x for x in range(1, replicas + 1) if not any(count % x for count in (replicas, *counts))]
    fitting = [x for x in sizes if not options.exact or x in (1, replicas)]
    if size not in fitting:
        rule = f"divide the {counts[0]} experts and the {replicas} replica(s)"
        rule = "be 1 or the number of replicas, in an exact run" if size in sizes else rule
        raise UsageError(
            f"--ep-size must {rule}. On {ranks} rank(s) of this mesh it can be "
            f"{', '.join(map(str, fitting))}, not {size}"
        )


def advise_on_cutting(zero_stage: str, links: list[ChainLink]) -> None:
    """ZeRO-2 and 3 hold one whole unit at a time, so a layer that hides most of the model spoils them."""
    sizes = {link: sum(parameter.size for parameter in link.parameters) for link in links}
    link = max(links, key=sizes.__getitem__)
    size, total = sizes[link], sum(sizes.values())
    could_be_cut = max(parameter.size for parameter in link.parameters) <= size * 0.6
    if "gradients" in SHARDED[zero_stage] and size > max(total / 2, _WORTH_CUTTING) and could_be_cut:
        warn(
            f"layer {link.name} ({type(link.layer).__name__}) is one unit with {size / total:.0%} of the "
            f"parameters, so {zero_stage} saves little memory. To have it cut, make it an nn.Sequential, or a subclass "
            "of nn.Chain with no forward and backward of its own"
        )


def advise_on_whole_windows(model: nn.Layer) -> None:
    if names := [name for link in chain_of(model) for name in given_whole_window(guarded(link.layer))]:
        more = f" and {len(names) - 1} more" if len(names) > 1 else ""
        warn(
            f"layer {names[0]}{more} may mix tokens, so every context rank runs it on the whole window. If it "
            "treats each token alone, set is_tokenwise = True on it"
        )
