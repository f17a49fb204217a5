"""The techniques, one per file, and what they stand on. engine/ puts them together.

Data parallelism    ddp, zero1, zero2, zero3, frozen, overlap
    on              unit, layout, zero_stage, sharded_model, state, sharded_optimizer
    and             gradient_norm, running_averages, tied_weights
Tensors             tensor, vocabulary, on slicing and tree_sum
Pipelines           schedules, pipeline, split_backward
Tokens              context, experts
"""
