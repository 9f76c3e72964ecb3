"""Each job's fields of TransformerConfig and of DistributedDataParallelConfig, and its recipe."""

STEPS = 6

# Megatron's own experts can train biases only under expert parallelism.
_EP = {"expert_model_parallel_size": 2, "add_bias_linear": True}
_SHARDED = {"use_distributed_optimizer": True}
_OVERLAPPED = _SHARDED | {"overlap_grad_reduce": True, "overlap_param_gather": True, "bucket_size": 50_000}
_RECOMPUTED = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}

COMPARED = {
    "data": (
        {"recompute_granularity": "selective", "recompute_modules": ["moe"]},
        {"overlap_grad_reduce": True, "bucket_size": 50_000},
        "rowwise",
    ),
    "sharded": (_RECOMPUTED, _OVERLAPPED | {"grad_reduce_in_fp32": False}, "rowwise"),
    "expert": (_EP, _OVERLAPPED, "blockwise"),
    "expert-tensor": ({"expert_tensor_parallel_size": 2, "moe_token_dispatcher_type": "allgather"}, {}, "rowwise"),
    "tensor": ({"tensor_model_parallel_size": 2, "sequence_parallel": True}, _SHARDED, "rowwise"),
    "pipeline": ({"pipeline_model_parallel_size": 2}, {}, "rowwise"),
}
JOBS = COMPARED | {
    "cache": ({}, _OVERLAPPED, "rowwise"),
    "resume": ({"expert_model_parallel_size": 2}, _OVERLAPPED, "rowwise"),
}
