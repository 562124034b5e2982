"""Streams random crops of Zarr arrays into GPU training batches."""

from damacy import fresh_build  # noqa: F401  # first, since the rest loads compiled code
from damacy.agent.workers import usable_cores as max_concurrency
from damacy.batch import Batch, BatchInfo
from damacy.config import Config, LatencyModel, NumaStrategy
from damacy.diagnostics.counts import Metric
from damacy.diagnostics.log import (
    LOG_DEBUG,
    LOG_ERROR,
    LOG_FATAL,
    LOG_INFO,
    LOG_TRACE,
    LOG_WARN,
    set_log_level,
    set_log_quiet,
)
from damacy.diagnostics.stats import Stats
from damacy.distributed.rank_group import RankGroup
from damacy.dtype import Dtype
from damacy.errors import (
    BudgetExceeded,
    DamacyError,
    DecodeError,
    DtypeMismatch,
    InvalidArgument,
    NativeCudaError,
    NotFound,
    OutOfMemory,
    PoolStarved,
    RankMismatch,
    ShutdownError,
    Status,
    StorageError,
    TryAgain,
)
from damacy.hierarchy.array import Array
from damacy.hierarchy.group import Group
from damacy.hierarchy.opening import open as open  # not in __all__, where it would hide the builtin
from damacy.pipeline import Pipeline
from damacy.sample import Sample
from damacy.training.field_batch import FieldBatch
from damacy.training.fields.field import Field
from damacy.training.loader import Loader
from damacy.training.sampling.foreground.options import Foreground
from damacy.training.sampling.samplers import RandomCrops, Tiles, Windows
from damacy.version import __version__

__all__ = [
    "LOG_DEBUG",
    "LOG_ERROR",
    "LOG_FATAL",
    "LOG_INFO",
    "LOG_TRACE",
    "LOG_WARN",
    "Array",
    "Batch",
    "BatchInfo",
    "BudgetExceeded",
    "Config",
    "DamacyError",
    "DecodeError",
    "Dtype",
    "DtypeMismatch",
    "Field",
    "FieldBatch",
    "Foreground",
    "Group",
    "InvalidArgument",
    "LatencyModel",
    "Loader",
    "Metric",
    "NativeCudaError",
    "NotFound",
    "NumaStrategy",
    "OutOfMemory",
    "Pipeline",
    "PoolStarved",
    "RandomCrops",
    "RankGroup",
    "RankMismatch",
    "Sample",
    "ShutdownError",
    "Stats",
    "Status",
    "StorageError",
    "Tiles",
    "TryAgain",
    "Windows",
    "__version__",
    "max_concurrency",
    "set_log_level",
    "set_log_quiet",
]
