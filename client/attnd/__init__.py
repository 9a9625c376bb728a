"""Client for attnd, the attention-offload service.

`attnd.hf` (transformers), `attnd.pytorch` and `attnd.capture` (PyTorch) are imported on their own.
"""

from attnd.asynchronous import AsyncCache, AsyncClient
from attnd.cache import Cache, CacheInfo
from attnd.client import Client
from attnd.cluster import Cluster
from attnd.diagnosis import Diagnosis
from attnd.engine import Engine, check
from attnd.errors import (
    AttndError,
    CacheFull,
    Conflict,
    Damaged,
    InvalidRequest,
    NotFound,
    Unavailable,
)
from attnd.merge import merge_states
from attnd.results import Accuracy, Metrics, Result

__all__ = [
    "Accuracy",
    "AsyncCache",
    "AsyncClient",
    "AttndError",
    "Cache",
    "CacheFull",
    "CacheInfo",
    "Client",
    "Cluster",
    "Conflict",
    "Damaged",
    "Diagnosis",
    "Engine",
    "InvalidRequest",
    "Metrics",
    "NotFound",
    "Result",
    "Unavailable",
    "check",
    "merge_states",
]
