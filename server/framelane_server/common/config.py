"""The server's settings, parsed once and shared by all its processes."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

MIB = 1 << 20
MAX_DEVICES = MAX_FRONTENDS = 64

LogFormat = Literal["text", "json"]
VideoDecoder = Literal["nvdec", "ffmpeg"]


def get_default_cache_dir() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "framelane"


@dataclass(frozen=True, slots=True, kw_only=True)
class Config:
    """`framelane serve` lowers the default limits to fit the memory: see memory_limits.py."""

    gpu: int | None = None  # None for the CPU. In a device process, that process's GPU.
    gpus: tuple[int | None, ...] = (None,)  # Each device process's `gpu`.
    host: str = "127.0.0.1"
    port: int = 8001
    metrics_port: int = 8002
    http_port: int | None = None
    frontends: int = 0
    lanes: int | None = None
    cache_dir: Path = field(default_factory=get_default_cache_dir)
    verify_images: Path | None = None
    allow_shared_memory: bool = False
    allow_model_control: bool = False
    poll_seconds: float = 0.0
    tls_cert: Path | None = None
    tls_key: Path | None = None
    tls_client_ca: Path | None = None
    token_file: Path | None = None
    cors_origin: Sequence[str] = ()
    public_metrics: bool = False
    max_calls: int = 4096
    max_pending_calls: int = 28_672
    max_connection_seconds: float = 0.0
    drain_seconds: float = 0.0
    watchdog_seconds: float = 30.0
    max_pixels: int = 200_000_000
    max_request_mib: int = 1024
    max_queued_frames: int = 16_384
    max_queued_mib: int = 1024
    max_queue_seconds: float = 0.5
    video_decoder: VideoDecoder = "ffmpeg"
    max_video_streams: int = 256
    max_video_pixels: int = 7680 * 4320
    max_video_mib: int = 0  # 0 derives it from the device's memory.
    receive_window_kib: int = 512
    ring_mib: int = 512
    device_memory_mib: int = 0  # Host memory reserved for each device's models and builds.
    frontend_memory_mib: int = 0  # For each front end's default limits. 0 divides all the memory.
    log_level: str = "info"
    log_format: LogFormat = "text"
    triton_metrics: bool = False
    otlp_endpoint: str | None = None
