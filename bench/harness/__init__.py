# ruff: noqa: F401
"""What the benchmarks share. Each benchmark keeps only its own problems, contenders, rounds and layout of tables."""

from grouped_fp8._tools.timing import Graph, Queued, race  # they time the GPU alone, for the library's tuner too

from .arguments import Parser, positive
from .contenders import GEMM_ERROR, LAYER_ERROR, MXFP4_LAYER_ERROR, Contender, attempt_each, check, failure, recipes
from .layers import Layer
from .machine import free_memory, gpu_model, is_installed, join_ranks, require_kernels, worker_count
from .records import RESULTS, Record, Row, load, new_record, save
from .reports import Report, Rows, describe_run, document, heading, host_table, plotting, table
from .timing import AddedMemory, Kernel, Work, eager_ms, host_us, medians, profile_kernels, take_turns, wall_seconds
